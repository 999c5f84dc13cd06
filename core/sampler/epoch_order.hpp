// The order of an epoch's samples, before any batching.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "core/sampler/permutation.hpp"
#include "core/sampler/sampler.hpp"

namespace dshost {

// What a seed is used for. The numbers are arbitrary, apart from other uses of the seed, and fixed.
enum class Draw : uint64_t {
  kSubset = 0x5a3b0001,
  kSamples = 0x5a3b0002,
  kBatches = 0x5a3b0003,
  kPools = 0x5a3b0004,
  kBlocks = 0x5a3b0005,
  kPasses = 0x5a3b0006,
  kWeights = 0x5a3b0007
};

inline uint64_t key_for(uint64_t seed, Draw draw, int64_t number) {
  return dsh_mix(dsh_mix(seed, static_cast<uint64_t>(draw)), static_cast<uint64_t>(number));
}

class EpochOrder {
 public:
  virtual ~EpochOrder() = default;

  // Of every epoch.
  [[nodiscard]] virtual int64_t size() const = 0;
  [[nodiscard]] virtual bool differs_between_epochs() const = 0;
  // Writes the keys from the position `first` on.
  virtual void fill(int64_t epoch, int64_t first, std::span<int64_t> keys) = 0;
  // Each sample that an epoch may hold.
  virtual void for_each_member(const std::function<void(int64_t key)>& visit) const = 0;
};

// Each sample once: those of `source.only`, of the subset, or else all.
class PlainOrder final : public EpochOrder {
 public:
  PlainOrder(const SamplerSettings& settings, const SampleSource& source)
      : seed_(settings.seed),
        shuffles_(settings.shuffle),
        all_(source.only.value_or(KeySet(0, source.samples))),
        size_(settings.subset.value_or(all_.size())) {
    if (size_ < all_.size()) subset_.emplace(all_.size(), key_for(seed_, Draw::kSubset, 0));
  }

  [[nodiscard]] int64_t size() const override { return size_; }
  [[nodiscard]] bool differs_between_epochs() const override { return shuffles_; }

  void fill(int64_t epoch, int64_t first, std::span<int64_t> keys) override {
    const Permutation shuffle(size_, key_for(seed_, Draw::kSamples, epoch));
    for (int64_t i = 0; i < std::ssize(keys); ++i) {
      keys[i] = member(shuffles_ ? shuffle(first + i) : first + i);
    }
  }

  void for_each_member(const std::function<void(int64_t key)>& visit) const override {
    for (int64_t i = 0; i < size_; ++i) visit(member(i));
  }

 private:
  [[nodiscard]] int64_t member(int64_t index) const {
    return all_[subset_ ? (*subset_)(index) : index];
  }

  uint64_t seed_;
  bool shuffles_;
  KeySet all_;
  int64_t size_;
  std::optional<Permutation> subset_;
};

}  // namespace dshost
