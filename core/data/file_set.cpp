#include "core/data/file_set.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <memory>
#include <system_error>

namespace dshost {
namespace {

// Hashes in checkpoints rest on this size.
constexpr uint64_t kBlockBytes = uint64_t{4} << 20;

[[noreturn]] void fail(const std::filesystem::path& path, int cause) {
  throw std::system_error(cause, std::generic_category(), "cannot read " + path.string());
}

int open_for_reading(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail(path, errno);
  return descriptor;
}

// Data may come in more shards than the usual soft limit of 1024.
void allow_many_open_files() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::min(limit.rlim_max, limit.rlim_cur + 1);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

template <class... Numbers>
void mix(uint64_t& hash, Numbers... numbers) {
  const std::array values{static_cast<int64_t>(numbers)...};
  hash = XXH3_64bits_withSeed(values.data(), sizeof values, hash);
}

// Returns how many bytes there were, or -1.
ssize_t read_fully(int descriptor, char* target, uint64_t length, uint64_t offset) {
  uint64_t done = 0;
  while (done < length) {
    const ssize_t got = TEMP_FAILURE_RETRY(
        ::pread(descriptor, target + done, length - done, static_cast<off_t>(offset + done)));
    if (got < 0) return -1;
    if (got == 0) break;
    done += got;
  }
  return static_cast<ssize_t>(done);
}

}  // namespace

FileSet::~FileSet() {
  for (const File& file : files_) {
    if (file.descriptor >= 0) ::close(file.descriptor);
  }
}

void FileSet::add(const std::filesystem::path& path, bool held) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) fail(path, errno);
  if (!S_ISREG(status.st_mode)) {
    throw std::runtime_error(path.string() + " cannot be a data file: it is not a regular file");
  }
  if (held) allow_many_open_files();
  files_.push_back({std::filesystem::absolute(path), held ? open_for_reading(path) : -1, status,
                    size() + status.st_size});
}

FileStamp FileSet::stamp() const {
  FileStamp stamp;
  for (const File& file : files_) {
    struct stat now{};
    // A file that is gone gives no wrong samples: whoever still needs it fails.
    if ((file.descriptor >= 0 ? ::fstat(file.descriptor, &now) : ::stat(file.path.c_str(), &now)) !=
        0) {
      now = file.first_status;
    }
    stamp.size += now.st_size;
    mix(stamp.modified, now.st_size, now.st_mtim.tv_sec, now.st_mtim.tv_nsec);
    mix(stamp.changed, stamp.modified, now.st_ctim.tv_sec, now.st_ctim.tv_nsec);
    mix(stamp.inodes, stamp.changed, now.st_ino);
  }
  return stamp;
}

void FileSet::extend(PrefixHash& prefix) const {
  const File& file = *std::ranges::upper_bound(files_, prefix.bytes, {}, &File::end);
  const uint64_t left = file.end - prefix.bytes;
  const uint64_t length = std::min(left, kBlockBytes);
  const auto block = std::make_unique_for_overwrite<char[]>(length);  // NOLINT(*-c-arrays)

  const int descriptor = file.descriptor >= 0 ? file.descriptor : open_for_reading(file.path);
  const ssize_t got = read_fully(descriptor, block.get(), length, file.first_status.st_size - left);
  const int cause = errno;
  if (file.descriptor < 0) ::close(descriptor);
  if (got < 0) fail(file.path, cause);
  prefix = {prefix.bytes + length, XXH3_64bits_withSeed(block.get(), got, prefix.hash)};
}

std::string FileSet::description() const {
  const size_t more = files_.size() - 1;
  std::string first = files_.front().path;
  if (more == 0) return first;
  return first + " and " + std::to_string(more) + (more == 1 ? " more file" : " more files");
}

}  // namespace dshost
