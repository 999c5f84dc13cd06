// Deals an endless row of turns to takers, in proportion to their weights.
#pragma once

#include <dshost/data.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace dshost {

// The takers are the leaves of a binary tree. Each node splits the turns that reach it between its
// halves as a line is drawn on pixels, from a random start. So every taker stays within a few turns
// of its due at all times, and any turn can be found without those before it.
//
// Checkpoints hold positions in these rows, so no release may change what this computes.
class Shares {
 public:
  struct Turn {
    int64_t taker;
    uint64_t earlier;  // turns of the same taker
  };

  // There is at least one weight, and all are positive and finite.
  Shares(std::span<const double> weights, uint64_t key) : key_(key), sums_(weights.size() + 1) {
    // Integers add up alike everywhere, and a power of two keeps the weights' ratios exact.
    const int bits = 62 - static_cast<int>(std::bit_width(weights.size()));
    const int shift = bits - 1 - std::ilogb(std::ranges::max(weights));
    for (size_t i = 0; i < weights.size(); ++i) {
      const auto weight = static_cast<uint64_t>(std::ldexp(weights[i], shift));
      sums_[i + 1] = sums_[i] + std::max<uint64_t>(weight, 1);
    }
  }

  [[nodiscard]] Turn operator()(uint64_t turn) const {
    using Wide = unsigned __int128;
    size_t low = 0;
    size_t high = sums_.size() - 1;
    while (high - low > 1) {
      const size_t middle = low + (high - low) / 2;
      const uint64_t whole = sums_[high] - sums_[low];
      const uint64_t left = sums_[middle] - sums_[low];
      const Wide line = Wide{turn} * left + ((Wide{dsh_mix(key_, middle)} * whole) >> 64);
      const auto gone_left = static_cast<uint64_t>(line / whole);
      const bool goes_left = static_cast<uint64_t>(line) - gone_left * whole + left >= whole;
      turn = goes_left ? gone_left : turn - gone_left;
      (goes_left ? high : low) = middle;
    }
    return {static_cast<int64_t>(low), turn};
  }

 private:
  uint64_t key_;
  std::vector<uint64_t> sums_;  // of the weights before each taker
};

}  // namespace dshost
