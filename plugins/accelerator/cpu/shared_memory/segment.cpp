#include "segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <random>
#include <string>
#include <system_error>
#include <utility>

namespace cpu::shared_memory {
namespace {

void check(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

std::string name_of(uint64_t token) { return "dshost-" + std::to_string(token); }

}  // namespace

Segment Segment::create(size_t bytes) {
  // The limit covers this memory too, and passing it is a signal.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
    throw std::runtime_error("`ulimit -f` is below the " + std::to_string(bytes) + " bytes needed");
  }
  std::random_device entropy;
  const uint64_t token = std::uniform_int_distribution<uint64_t>()(entropy);
  Segment segment(memfd_create(name_of(token).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING), token);
  const int descriptor = segment.descriptor_;
  check(descriptor >= 0, "memfd_create");
  check(fchmod(descriptor, S_IRUSR | S_IWUSR) == 0, "fchmod");
  check(ftruncate(descriptor, static_cast<off_t>(bytes)) == 0, "ftruncate");
  check(fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0, "sealing");
  segment.map(bytes);
  return segment;
}

Segment Segment::open(const Address& address, size_t bytes) {
  const std::string path =
      "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
  // In another container these numbers may lead to any file, which must not even be opened.
  std::error_code error;
  const std::string target = std::filesystem::read_symlink(path, error);
  if (error == std::errc::permission_denied) throw std::system_error(error, path);
  if (!target.starts_with("/memfd:" + name_of(address.token))) {
    throw std::runtime_error("it does not see the process that made the memory");
  }
  Segment segment(::open(path.c_str(), O_RDWR | O_CLOEXEC), address.token);
  check(segment.descriptor_ >= 0, path.c_str());
  if (std::filesystem::file_size(path) != bytes) {
    throw std::runtime_error("the memory was laid out by another release of the cpu plugin");
  }
  segment.map(bytes);
  return segment;
}

Segment::Segment(Segment&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)),
      token_(other.token_),
      data_(std::exchange(other.data_, nullptr)),
      bytes_(other.bytes_) {}

Segment::~Segment() {
  if (data_ != nullptr) munmap(data_, bytes_);
  close();
}

void Segment::map(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  check(data != MAP_FAILED, "mmap");
  data_ = static_cast<std::byte*>(data);
  bytes_ = bytes;
}

void Segment::reserve(size_t offset, size_t bytes) const {
  while (fallocate(descriptor_, 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) != 0) {
    check(errno == EINTR, "fallocate");
  }
}

void Segment::close() {
  if (descriptor_ >= 0) ::close(std::exchange(descriptor_, -1));
}

Segment::Address Segment::address() const { return {getpid(), descriptor_, token_}; }

}  // namespace cpu::shared_memory
