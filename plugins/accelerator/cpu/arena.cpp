#include "arena.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>

namespace cpu {

void* Arena::allocate(size_t bytes) {
  if (bytes > PTRDIFF_MAX) return nullptr;
  bytes = (std::max<size_t>(bytes, 1) + kPage - 1) / kPage * kPage;
  const std::scoped_lock lock(mutex_);
  const auto best_fit = [&] { return free_by_size_.lower_bound({bytes, nullptr}); };
  if (best_fit() == free_by_size_.end() && !grow(bytes)) return nullptr;

  const auto [size, start] = *best_fit();
  remove_free(start, size);
  if (size > bytes) add_free(start + bytes, size - bytes);
  in_use_[start] = bytes;
  return start;
}

bool Arena::free(void* address) {
  if (reinterpret_cast<uintptr_t>(address) % kPage != 0) return false;
  const std::scoped_lock lock(mutex_);
  const auto block = in_use_.extract(address);
  if (block.empty()) return false;
  add_free(static_cast<std::byte*>(address), block.mapped());
  return true;
}

bool Arena::grow(size_t bytes) {
  // Or tensors that keep growing would leave a trail of blocks, each too small for the next.
  while (!free_by_size_.empty() && free_by_size_.rbegin()->first >= kSegment) {
    const auto [size, start] = *free_by_size_.rbegin();
    remove_free(start, size);
    munmap(start, size);
    mapped_ -= size;
  }

  const size_t size = std::max(bytes, kSegment);
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return false;
  madvise(start, size, MADV_HUGEPAGE);  // fewer faults and TLB misses, where the system allows it
  add_free(static_cast<std::byte*>(start), size);
  mapped_ += size;
  return true;
}

void Arena::add_free(std::byte* start, size_t bytes) {
  if (const auto after = free_by_address_.find(start + bytes); after != free_by_address_.end()) {
    bytes += after->second;
    remove_free(after->first, after->second);
  }
  if (const auto next = free_by_address_.lower_bound(start); next != free_by_address_.begin()) {
    const auto [before, size] = *std::prev(next);
    if (before + size == start) {
      remove_free(before, size);
      start = before;
      bytes += size;
    }
  }
  free_by_address_[start] = bytes;
  free_by_size_.emplace(bytes, start);
}

void Arena::remove_free(std::byte* start, size_t bytes) {
  free_by_address_.erase(start);
  free_by_size_.erase({bytes, start});
}

}  // namespace cpu
