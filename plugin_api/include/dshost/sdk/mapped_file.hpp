// A read-only memory map of a whole file. Needs no LibTorch.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <stdexcept>
#include <string_view>
#include <system_error>

namespace dshost {

// Copies share the mapping, which lasts until the last of them goes. The file may be renamed or
// deleted meanwhile, but not shortened.
class MappedFile {
 public:
  // Throws, naming the file and the cause.
  explicit MappedFile(const std::filesystem::path& path) : path_(path) {
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status{};
    if (file.number < 0 || ::fstat(file.number, &status) != 0) fail();
    if (!S_ISREG(status.st_mode)) {
      throw std::runtime_error("cannot read " + path.string() + ": it is not a regular file");
    }
    size_ = static_cast<size_t>(status.st_size);
    if (size_ == 0) return;
    void* address = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number, 0);
    if (address == MAP_FAILED) fail();
    mapping_.reset(address, [size = size_](void* start) { ::munmap(start, size); });
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  [[nodiscard]] std::span<const std::byte> bytes() const {
    return {static_cast<const std::byte*>(mapping_.get()), size_};
  }

  [[nodiscard]] std::string_view text() const {
    return {static_cast<const char*>(mapping_.get()), size_};
  }

 private:
  struct Descriptor {
    explicit Descriptor(int opened) : number(opened) {}
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor() {
      if (number >= 0) ::close(number);
    }
    int number;
  };

  [[noreturn]] void fail() const {
    const int cause = errno;
    throw std::system_error(cause, std::generic_category(), "cannot read " + path_.string());
  }

  std::filesystem::path path_;
  std::shared_ptr<void> mapping_;
  size_t size_ = 0;
};

}  // namespace dshost
