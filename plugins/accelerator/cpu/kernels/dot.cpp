#include <array>

#include "functions.hpp"

namespace cpu::DSHOST_ISA {

[[gnu::flatten]] float dot(const float* left, const float* right, int64_t size) {
  constexpr int64_t kSums = 8;  // enough to hide the latency of an addition
  std::array<Vector, kSums> sums{};
  for (; size >= kSums * kLanes; size -= kSums * kLanes) {
    repeat<kSums>([&](int64_t i) {
      sums[i] = multiply_add(load(left), load(right), sums[i]);
      left += kLanes;
      right += kLanes;
    });
  }
  Vector sum{};
  repeat<kSums>([&](int64_t i) { sum += sums[i]; });
  for_each_vector(size, [&](int64_t i, int64_t count) {
    sum = multiply_add(load(left + i, count), load(right + i, count), sum);
  });
  return sum_of_lanes(sum);
}

}  // namespace cpu::DSHOST_ISA
