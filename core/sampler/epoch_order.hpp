// The order of an epoch's samples, before any batching.
#pragma once

#include <cstdint>
#include <optional>

#include "core/sampler/permutation.hpp"
#include "core/sampler/sampler.hpp"

namespace dshost {

// What a seed is used for. The numbers are arbitrary, apart from other uses of the seed, and fixed.
enum class Draw : uint64_t { kSubset = 0x5a3b0001, kSamples = 0x5a3b0002, kBatches = 0x5a3b0003 };

inline uint64_t key_for(uint64_t seed, Draw draw, int64_t epoch) {
  return dsh_mix(dsh_mix(seed, static_cast<uint64_t>(draw)), static_cast<uint64_t>(epoch));
}

class EpochOrder {
 public:
  EpochOrder(const SamplerSettings& settings, int64_t samples, int64_t epoch)
      : size_(settings.subset.value_or(samples)) {
    if (size_ < samples) subset_.emplace(samples, key_for(settings.seed, Draw::kSubset, 0));
    if (settings.shuffle) shuffle_.emplace(size_, key_for(settings.seed, Draw::kSamples, epoch));
  }

  [[nodiscard]] int64_t size() const { return size_; }

  [[nodiscard]] int64_t operator[](int64_t position) const {
    const int64_t member = shuffle_ ? (*shuffle_)(position) : position;
    return subset_ ? (*subset_)(member) : member;
  }

 private:
  int64_t size_;
  std::optional<Permutation> subset_;
  std::optional<Permutation> shuffle_;
};

}  // namespace dshost
