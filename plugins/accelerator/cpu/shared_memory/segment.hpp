// Memory that processes of one user share. It has no name in any file system, so it ends with the
// last of them however they end, and the size of /dev/shm is nothing to it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace cpu::shared_memory {

// Failures are std::runtime_error.
class Segment {
 public:
  // How another process finds it: among the maker's descriptors, in /proc.
  struct Address {
    int32_t process = 0;
    int32_t descriptor = 0;
    uint64_t token = 0;
  };

  static Segment create(size_t bytes);
  static Segment open(const Address& address, size_t bytes);

  Segment(Segment&& other) noexcept;
  Segment& operator=(Segment&&) = delete;
  ~Segment();

  // Takes the pages now. Touching one that the system then cannot give would be a SIGBUS.
  void reserve(size_t offset, size_t bytes) const;
  // Nobody can open it through this process any more. The memory stays.
  void close();

  [[nodiscard]] Address address() const;
  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  Segment(int descriptor, uint64_t token) : descriptor_(descriptor), token_(token) {}
  void map(size_t bytes);

  int descriptor_;
  uint64_t token_;
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace cpu::shared_memory
