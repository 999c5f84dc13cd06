#include "file.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

namespace dshost::logger {
namespace {

namespace fs = std::filesystem;

void check(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

struct LineBuffer {
  ~LineBuffer() { std::free(data); }

  char* data = nullptr;
  size_t capacity = 0;
};

}  // namespace

File::File(const fs::path& path) : file_(std::fopen(path.c_str(), "a+e")) {
  check(file_ != nullptr);
}

std::string File::read(int64_t offset, size_t length) const {
  std::string bytes(length, '\0');
  const ssize_t count = ::pread(::fileno(file_.get()), bytes.data(), length, offset);
  check(count >= 0);
  bytes.resize(static_cast<size_t>(count));
  return bytes;
}

void File::for_each_line(const std::function<bool(std::string_view)>& visit) const {
  seek(0, SEEK_SET);
  // A seek is what lets a stream turn from reading to writing, also after `visit` has thrown.
  const auto seek_end = [](FILE* file) { ::fseeko(file, 0, SEEK_END); };
  const std::unique_ptr<FILE, decltype(seek_end)> reading(file_.get(), seek_end);
  LineBuffer line;
  ssize_t length = 0;
  do {
    length = ::getline(&line.data, &line.capacity, file_.get());
  } while (length > 0 && visit({line.data, static_cast<size_t>(length)}));
  check(length >= 0 || std::feof(file_.get()) != 0);
}

int64_t File::size() const {
  seek(0, SEEK_END);
  return ::ftello(file_.get());
}

void File::append(std::string_view bytes) {
  check(std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
}

void File::flush() { check(std::fflush(file_.get()) == 0); }

void File::cut_to(int64_t length) {
  flush();
  check(::ftruncate(::fileno(file_.get()), length) == 0);
  seek(0, SEEK_END);
}

void File::close() { check(std::fclose(file_.release()) == 0); }

void File::seek(int64_t offset, int origin) const {
  check(::fseeko(file_.get(), offset, origin) == 0);
}

void replace_file(const fs::path& path, const std::function<void(File&)>& fill) {
  const fs::path partial = path.string() + ".partial";
  File file(partial);
  try {
    file.cut_to(0);
    fill(file);
    file.close();
    fs::rename(partial, path);
  } catch (const std::system_error&) {
    ::unlink(partial.c_str());
    throw;
  }
}

void keep_as_earlier(const fs::path& path) {
  std::error_code unreadable;
  if (!fs::exists(path, unreadable)) return;
  for (int number = 1;; ++number) {
    const std::string extension = ".earlier-" + std::to_string(number) + path.extension().string();
    const fs::path kept = fs::path(path).replace_extension(extension);
    if (!fs::exists(kept, unreadable)) return fs::rename(path, kept);
  }
}

}  // namespace dshost::logger
