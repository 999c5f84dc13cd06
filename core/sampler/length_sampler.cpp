#include "core/sampler/length_sampler.hpp"

#include <algorithm>
#include <array>
#include <dshost/sdk/host.hpp>
#include <limits>
#include <numeric>
#include <string>
#include <utility>

namespace dshost {
namespace {

// Eight bytes, since the speed of the sort is that of memory.
struct Sample {
  uint32_t key;
  int32_t length;
};

// A stable radix sort by `rank_of`, which is at most `highest`. Most data needs one pass.
template <class Rank>
void radix_sort(std::vector<Sample>& samples, uint32_t highest, const Rank& rank_of) {
  constexpr uint32_t kDigitBits = 16;
  constexpr uint32_t kDigitMask = (1U << kDigitBits) - 1;
  std::vector<Sample> sorted(samples.size());
  for (uint32_t shift = 0; shift < 32 && (highest >> shift) != 0; shift += kDigitBits) {
    const auto digit = [&](Sample sample) { return (rank_of(sample) >> shift) & kDigitMask; };
    std::vector<size_t> next(std::min(highest >> shift, kDigitMask) + 1);
    for (const Sample sample : samples) ++next[digit(sample)];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), size_t{0});
    for (const Sample sample : samples) sorted[next[digit(sample)]++] = sample;
    samples.swap(sorted);
  }
}

class LengthSampler final : public Sampler {
 public:
  LengthSampler(const SamplerSettings& settings, const SampleSource& source,
                std::unique_ptr<EpochOrder> order)
      : settings_(settings), lengths_(source.lengths), order_(std::move(order)) {
    if (const int64_t most = std::max(source.samples, order_->size());
        !std::in_range<uint32_t>(most)) {
      throw UsageError("--data.frames sorts at most 4,294,967,295 samples, and the data has " +
                       std::to_string(most) + ": use fixed batches");
    }
    order_->for_each_member(
        [&](int64_t key) { longest_ = std::max(longest_, checked_length(key, source)); });
    if (settings.drop_last && fits(order_->size() + 1, longest_)) {
      throw UsageError("--data.drop-last leaves nothing, since the " +
                       std::to_string(order_->size()) +
                       " samples do not fill one batch: turn it off, or lower --data.frames");
    }
  }

  StepPlan plan(int64_t epoch, int64_t cursor) override {
    const int64_t batches = prepare(epoch);
    if (cursor >= batches) return {.next_cursor = cursor, .ends_epoch = true};

    const int64_t end = std::min(batches, cursor + settings_.batches_per_step());
    const Permutation shuffle(batches, key_for(settings_.seed, Draw::kBatches, epoch));
    const auto batch_at = [&](int64_t index) {
      return batch(settings_.shuffle ? shuffle(index) : index);
    };

    StepPlan step{.next_cursor = end, .ends_epoch = end == batches};
    for (int64_t index = cursor; index < end; ++index) step.samples += std::ssize(batch_at(index));
    for (int64_t first = cursor; first < end; first += settings_.world_size) {
      MicroBatch& mine = step.micro_batches.emplace_back();
      mine.filler = first + settings_.rank >= end;
      const auto samples = batch_at(mine.filler ? first : first + settings_.rank);
      for (const Sample sample : samples) mine.keys.push_back(sample.key);
      mine.first_draw = samples.data() - samples_.data();
    }
    return step;
  }

  std::optional<int64_t> steps_left(int64_t epoch, int64_t cursor) override {
    const int64_t left = std::max<int64_t>(0, prepare(epoch) - cursor);
    return (left + settings_.batches_per_step() - 1) / settings_.batches_per_step();
  }

 private:
  [[nodiscard]] int32_t checked_length(int64_t key, const SampleSource& source) const {
    const int32_t length = lengths_[key];
    if (length >= 0 && length <= *settings_.frames) return length;
    const std::string fact = source.describe(key) + " has length " + std::to_string(length);
    if (length < 0) throw std::runtime_error(fact + ": a length cannot be negative");
    throw UsageError(fact + ", which is more than --data.frames " +
                     std::to_string(*settings_.frames) + ": raise it, or shorten the sample");
  }

  [[nodiscard]] bool fits(int64_t count, int32_t longest) const {
    return count <= settings_.batch_size && count * longest <= *settings_.frames;
  }

  [[nodiscard]] std::span<const Sample> batch(int64_t index) const {
    return std::span(samples_).subspan(bounds_[index], bounds_[index + 1] - bounds_[index]);
  }

  // Makes the epoch's batches unless they are at hand, and returns their number.
  int64_t prepare(int64_t epoch) {
    if (!order_->differs_between_epochs()) epoch = 0;
    if (epoch_ != epoch) {
      epoch_.reset();
      gather(epoch);
      sort_by_length();
      cut_into_batches();
      epoch_ = epoch;
    }
    return std::ssize(bounds_) - 1;
  }

  // Two loops, so that the cache misses of the second overlap.
  void gather(int64_t epoch) {
    samples_.resize(order_->size());
    std::array<int64_t, 1024> keys{};
    for (int64_t first = 0; first < order_->size(); first += std::ssize(keys)) {
      const int64_t count = std::min(std::ssize(keys), order_->size() - first);
      order_->fill(epoch, first, std::span(keys).first(count));
      for (int64_t i = 0; i < count; ++i) samples_[first + i].key = static_cast<uint32_t>(keys[i]);
    }
    for (Sample& sample : samples_) sample.length = lengths_[sample.key];
  }

  void sort_by_length() {
    const auto grid = static_cast<uint32_t>(
        std::min<int64_t>(settings_.grid, std::numeric_limits<int32_t>::max()));
    const auto cell = [grid](int32_t length) {
      return (static_cast<uint32_t>(length) + grid - 1) / grid;
    };
    const uint32_t highest = cell(longest_);
    radix_sort(samples_, highest, [&](Sample sample) {
      return settings_.rising ? cell(sample.length) : highest - cell(sample.length);
    });
  }

  void cut_into_batches() {
    bounds_.assign(1, 0);
    int64_t count = 0;
    int32_t longest = 0;
    for (const Sample sample : samples_) {
      if (!fits(count + 1, std::max(longest, sample.length))) {
        bounds_.push_back(bounds_.back() + count);
        count = 0;
        longest = 0;
      }
      ++count;
      longest = std::max(longest, sample.length);
    }
    const bool dropped = settings_.drop_last && fits(count + 1, longest);
    if (count > 0 && !dropped) bounds_.push_back(bounds_.back() + count);
  }

  SamplerSettings settings_;
  std::span<const int32_t> lengths_;
  std::unique_ptr<EpochOrder> order_;
  int32_t longest_ = 0;

  std::optional<int64_t> epoch_;  // that the next two belong to
  std::vector<Sample> samples_;   // sorted
  std::vector<int64_t> bounds_;   // batch i is samples_[bounds_[i], bounds_[i + 1])
};

}  // namespace

std::unique_ptr<Sampler> make_length_sampler(const SamplerSettings& settings,
                                             const SampleSource& source,
                                             std::unique_ptr<EpochOrder> order) {
  return std::make_unique<LengthSampler>(settings, source, std::move(order));
}

}  // namespace dshost
