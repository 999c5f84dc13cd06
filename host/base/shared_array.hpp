#pragma once

#include <sys/mman.h>

#include <memory>
#include <span>
#include <type_traits>

#include "host/base/error.hpp"

namespace dshost::host {

// Objects in memory that stays shared with the processes forked afterwards.
template <class T>
class SharedArray {
  static_assert(std::is_trivially_destructible_v<T>);

 public:
  explicit SharedArray(size_t count) {
    void* memory = ::mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw_errno("cannot map shared memory");
    items_ = {static_cast<T*>(memory), count};
    std::uninitialized_value_construct(items_.begin(), items_.end());
  }
  SharedArray(const SharedArray&) = delete;
  SharedArray& operator=(const SharedArray&) = delete;
  ~SharedArray() { ::munmap(items_.data(), items_.size_bytes()); }

  T& operator[](size_t index) const { return items_[index]; }

 private:
  std::span<T> items_;
};

}  // namespace dshost::host
