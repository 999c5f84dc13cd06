// Epochs that are drawn by weight, class and source, and so may hold a sample twice or not at all.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "core/sampler/epoch_order.hpp"
#include "core/sampler/pools.hpp"
#include "core/sampler/shares.hpp"

namespace dshost {

// The run is one endless row of draws, cut into epochs. Each draw goes to a pool, and takes that
// pool's next sample. A pool goes through its samples in passes, whatever the epochs, and shuffles
// each pass anew. With unequal weights, a pass holds each sample as often as its weight says.
//
// Checkpoints hold positions in this row, so no release may change what it computes.
class DrawnOrder final : public EpochOrder {
 public:
  DrawnOrder(const SamplerSettings& settings, std::vector<Pool> pools,
             std::span<const double> weights);

  [[nodiscard]] int64_t size() const override { return size_; }
  [[nodiscard]] bool differs_between_epochs() const override { return true; }
  void fill(int64_t epoch, int64_t first, std::span<int64_t> keys) override;
  void for_each_member(const std::function<void(int64_t key)>& visit) const override;

 private:
  [[nodiscard]] Shares::Turn turn_at(int64_t epoch, int64_t position);
  void shuffle_block(uint64_t start, int64_t count);
  [[nodiscard]] int64_t key_at(Shares::Turn turn) const;

  uint64_t seed_;
  bool shuffles_;
  std::vector<Pool> pools_;
  int64_t size_;
  Shares between_pools_;
  std::vector<std::optional<Shares>> within_pools_;  // nothing where all weights are equal

  std::optional<uint64_t> block_start_;
  std::vector<Shares::Turn> block_;
};

}  // namespace dshost
