#include "core/store/durable_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <dshost/sdk/mapped_file.hpp>
#include <stdexcept>
#include <system_error>
#include <utility>
#include <vector>

namespace dshost::store {
namespace {

namespace fs = std::filesystem;

// Small enough to be still in the cache when it has been hashed.
constexpr size_t kChunkBytes = size_t{1} << 20;

[[noreturn]] void fail(const char* verb, const fs::path& path) {
  const int cause = errno;
  throw std::system_error(cause, std::generic_category(),
                          std::string("cannot ") + verb + " " + path.string());
}

class InputFile {
 public:
  explicit InputFile(const fs::path& path)
      : descriptor_(::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (descriptor_ < 0) fail("open", path);
  }
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile() { ::close(descriptor_); }

  [[nodiscard]] int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

fs::path parent_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

}  // namespace

OutputFile::OutputFile(fs::path path)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail("write", path_);
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void OutputFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const size_t wanted = std::min(bytes.size(), kChunkBytes);
    const ssize_t written = TEMP_FAILURE_RETRY(::write(descriptor_, bytes.data(), wanted));
    if (written < 0) fail("write", path_);
    checksum_.add(bytes.first(written));
    size_ += written;
    bytes = bytes.subspan(written);
  }
}

FileReceipt OutputFile::finish() {
  if (TEMP_FAILURE_RETRY(::fsync(descriptor_)) != 0) fail("write", path_);
  // NFS may report a full disk only now.
  if (::close(std::exchange(descriptor_, -1)) != 0) fail("write", path_);
  return {path_.filename().string(), size_, checksum_.hex()};
}

FileReceipt write_file(const fs::path& path, std::string_view contents) {
  OutputFile file(path);
  file.write(contents);
  return file.finish();
}

void copy_contents(const fs::path& from, const fs::path& to) {
  write_file(to, MappedFile(from).text());
}

std::string checksum_file(const fs::path& path) {
  const InputFile file(path);
  std::vector<std::byte> buffer(std::min<uintmax_t>(kChunkBytes, fs::file_size(path) + 1));
  Checksum checksum;
  for (;;) {
    const ssize_t got = TEMP_FAILURE_RETRY(::read(file.descriptor(), buffer.data(), buffer.size()));
    if (got < 0) fail("read", path);
    if (got == 0) return checksum.hex();
    checksum.add(std::span(buffer).first(got));
  }
}

void replace_through(const fs::path& path, const std::function<void(const fs::path&)>& write) {
  std::error_code ignored;
  const fs::file_status status = fs::status(path, ignored);
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    throw std::runtime_error("cannot write " + path.string() + ": it is not a regular file");
  }
  // A fixed name, so that the next attempt clears what a killed one left.
  const fs::path temporary = parent_of(path) / ("." + path.filename().string() + ".tmp");
  try {
    fs::remove(temporary, ignored);
    write(temporary);
    move_path(temporary, path);
  } catch (...) {
    fs::remove(temporary, ignored);
    throw;
  }
  sync_path(parent_of(path));
}

void replace_file(const fs::path& path, std::string_view contents) {
  replace_through(path, [&](const fs::path& temporary) { write_file(temporary, contents); });
}

void sync_path(const fs::path& path) {
  const InputFile file(path);
  // Some network file systems have no way to sync a directory, and say so with EINVAL.
  if (TEMP_FAILURE_RETRY(::fsync(file.descriptor())) != 0 && errno != EINVAL) fail("sync", path);
}

void move_path(const fs::path& from, const fs::path& to) {
  std::error_code cause;
  fs::rename(from, to, cause);
  if (cause) throw std::system_error(cause, "cannot move " + from.string() + " to " + to.string());
}

void make_directories(const fs::path& path) {
  std::error_code cause;
  if (fs::is_directory(path, cause)) return;
  if (parent_of(path) != path) make_directories(parent_of(path));
  fs::create_directory(path, cause);
  if (cause) throw std::system_error(cause, "cannot make the folder " + path.string());
  sync_path(parent_of(path));
}

}  // namespace dshost::store
