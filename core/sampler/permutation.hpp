// A keyed permutation of 0..size-1 that is computed, not stored.
#pragma once

#include <dshost/data.h>

#include <algorithm>
#include <bit>
#include <cstdint>

namespace dshost {

// A Feistel network on the smallest power of two that holds `size`. A result that falls outside is
// fed back in ("cycle walking"), which keeps it a bijection.
//
// Checkpoints hold positions in these orders, so no release may change what this computes.
class Permutation {
 public:
  Permutation(int64_t size, uint64_t key) : size_(static_cast<uint64_t>(size)), key_(key) {
    const int bits = std::max(4, 64 - std::countl_zero(std::max<uint64_t>(size_, 1) - 1));
    low_bits_ = bits / 2;
    low_mask_ = (uint64_t{1} << low_bits_) - 1;
    high_mask_ = (uint64_t{1} << (bits - low_bits_)) - 1;
    // Narrow halves mix slowly.
    rounds_ = 2 * static_cast<uint64_t>(std::max(3, 2 + 16 / low_bits_));
  }

  [[nodiscard]] int64_t operator()(int64_t index) const {
    auto value = static_cast<uint64_t>(index);
    do {
      value = encrypt(value);
    } while (value >= size_);
    return static_cast<int64_t>(value);
  }

 private:
  // Halves are added rather than xored, since xor reaches only the even permutations.
  [[nodiscard]] uint64_t encrypt(uint64_t value) const {
    uint64_t low = value & low_mask_;
    uint64_t high = value >> low_bits_;
    for (uint64_t round = 0; round < rounds_; round += 2) {
      high = (high + dsh_mix(key_, (round << 32) | low)) & high_mask_;
      low = (low + dsh_mix(key_, ((round + 1) << 32) | high)) & low_mask_;
    }
    return (high << low_bits_) | low;
  }

  uint64_t size_;
  uint64_t key_;
  int low_bits_;
  uint64_t low_mask_;
  uint64_t high_mask_;
  uint64_t rounds_;
};

}  // namespace dshost
