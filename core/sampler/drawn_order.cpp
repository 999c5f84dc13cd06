#include "core/sampler/drawn_order.hpp"

#include <algorithm>
#include <unordered_map>

namespace dshost {
namespace {

// Pools take turns in a regular pattern, which would always put the same classes into one batch.
// So the turns are shuffled in blocks of this many.
constexpr int64_t kBlock = 1024;

std::vector<double> shares_of(const std::vector<Pool>& pools) {
  std::vector<double> shares(pools.size());
  std::ranges::transform(pools, shares.begin(), &Pool::share);
  return shares;
}

std::optional<Shares> shares_within(const KeySet& keys, std::span<const double> all_weights,
                                    uint64_t key) {
  if (all_weights.empty()) return std::nullopt;
  std::vector<double> weights(keys.size());
  for (int64_t i = 0; i < keys.size(); ++i) weights[i] = all_weights[keys[i]];
  if (std::ranges::count(weights, weights.front()) == keys.size()) return std::nullopt;
  return Shares(weights, key);
}

}  // namespace

DrawnOrder::DrawnOrder(const SamplerSettings& settings, std::vector<Pool> pools,
                       std::span<const double> weights)
    : seed_(settings.seed),
      shuffles_(settings.shuffle),
      pools_(std::move(pools)),
      size_(epoch_size(settings, pools_)),
      between_pools_(shares_of(pools_), key_for(seed_, Draw::kPools, 0)) {
  for (int64_t i = 0; i < std::ssize(pools_); ++i) {
    within_pools_.push_back(
        shares_within(pools_[i].keys, weights, key_for(seed_, Draw::kWeights, i)));
  }
}

void DrawnOrder::fill(int64_t epoch, int64_t first, std::span<int64_t> keys) {
  for (int64_t i = 0; i < std::ssize(keys); ++i) keys[i] = key_at(turn_at(epoch, first + i));
}

void DrawnOrder::for_each_member(const std::function<void(int64_t key)>& visit) const {
  for (const Pool& pool : pools_) {
    for (int64_t i = 0; i < pool.keys.size(); ++i) visit(pool.keys[i]);
  }
}

Shares::Turn DrawnOrder::turn_at(int64_t epoch, int64_t position) {
  const uint64_t draw = static_cast<uint64_t>(epoch) * size_ + position;
  if (!shuffles_ || pools_.size() == 1) return between_pools_(draw);
  // No block reaches into the next epoch, so that each epoch has the pools' exact shares.
  const int64_t place = position % kBlock;
  if (block_start_ != draw - place) {
    shuffle_block(draw - place, std::min(kBlock, size_ - (position - place)));
  }
  return block_[place];
}

// Only the pools change places. Each still gives its samples in their order.
void DrawnOrder::shuffle_block(uint64_t start, int64_t count) {
  const Permutation shuffle(count, key_for(seed_, Draw::kBlocks, static_cast<int64_t>(start)));
  std::unordered_map<int64_t, uint64_t> next;  // by pool
  block_.resize(count);
  for (int64_t i = 0; i < count; ++i) {
    const Shares::Turn turn = between_pools_(start + i);
    next.try_emplace(turn.taker, turn.earlier);
    block_[shuffle(i)].taker = turn.taker;
  }
  for (Shares::Turn& turn : block_) turn.earlier = next[turn.taker]++;
  block_start_ = start;
}

int64_t DrawnOrder::key_at(Shares::Turn turn) const {
  const KeySet& keys = pools_[turn.taker].keys;
  const uint64_t pass = turn.earlier / keys.size();
  auto place = static_cast<int64_t>(turn.earlier % keys.size());
  if (shuffles_) {
    place =
        Permutation(keys.size(), dsh_mix(key_for(seed_, Draw::kPasses, turn.taker), pass))(place);
  }
  const std::optional<Shares>& weighted = within_pools_[turn.taker];
  return keys[weighted ? (*weighted)(pass * keys.size() + place).taker : place];
}

}  // namespace dshost
