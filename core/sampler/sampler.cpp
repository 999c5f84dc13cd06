#include "core/sampler/sampler.hpp"

#include <algorithm>
#include <dshost/sdk/host.hpp>
#include <string>
#include <utility>

#include "core/sampler/drawn_order.hpp"
#include "core/sampler/length_sampler.hpp"

namespace dshost {
namespace {

struct Range {
  int64_t first;
  int64_t count;

  // One of `parts` consecutive runs, as even as possible, the longer ones first.
  [[nodiscard]] Range part(int64_t index, int64_t parts) const {
    const int64_t least = count / parts;
    const int64_t extra = count % parts;
    return {first + index * least + std::min(index, extra), least + (index < extra ? 1 : 0)};
  }

  [[nodiscard]] int64_t parts_of_at_most(int64_t limit) const {
    return count / limit + (count % limit != 0 ? 1 : 0);
  }
};

int64_t samples_per_step(const SamplerSettings& settings) {
  return settings.global_batch_size.value_or(settings.batch_size * settings.batches_per_step());
}

// The fewest samples that make a step.
int64_t smallest_step(const SamplerSettings& settings) {
  return settings.drop_last ? samples_per_step(settings) : 1;
}

[[noreturn]] void refuse_dropping_everything(const SamplerSettings& settings, int64_t samples) {
  throw UsageError("--data.drop-last leaves nothing, since a step takes " +
                   std::to_string(samples_per_step(settings)) + " samples and the data has " +
                   std::to_string(samples) + ": turn it off, or use smaller batches");
}

struct Slot {
  Range samples;
  bool filler;
};

std::vector<Slot> share_evenly(const SamplerSettings& settings, Range step) {
  const Range leader = step.part(0, settings.world_size);
  const Range mine = step.part(settings.rank, settings.world_size);
  const int64_t filled = mine.parts_of_at_most(settings.batch_size);
  std::vector<Slot> slots(leader.parts_of_at_most(settings.batch_size));
  for (int64_t i = 0; i < std::ssize(slots); ++i) {
    slots[i] = {i < filled ? mine.part(i, filled) : leader.part(i, std::ssize(slots)), i >= filled};
  }
  return slots;
}

std::vector<Slot> deal_in_turn(const SamplerSettings& settings, Range step) {
  const int64_t size = settings.batch_size;
  std::vector<Slot> slots;
  for (int64_t leaders = 0; leaders < step.count; leaders += size * settings.world_size) {
    const int64_t mine = leaders + size * settings.rank;
    const int64_t start = mine < step.count ? mine : leaders;
    slots.push_back({{step.first + start, std::min(size, step.count - start)}, start != mine});
  }
  return slots;
}

// This rank's micro-batches of a step that takes the positions in `step`. `fill` writes the keys
// from a position on.
template <class Fill>
std::vector<MicroBatch> deal(const SamplerSettings& settings, Range step, const Fill& fill) {
  std::vector<MicroBatch> batches;
  for (const auto& [range, filler] :
       settings.is_invariant ? deal_in_turn(settings, step) : share_evenly(settings, step)) {
    MicroBatch& batch =
        batches.emplace_back(std::vector<int64_t>(range.count), filler, range.first);
    fill(range.first, std::span(batch.keys));
  }
  return batches;
}

class FixedSampler final : public Sampler {
 public:
  FixedSampler(const SamplerSettings& settings, std::unique_ptr<EpochOrder> order)
      : settings_(settings), order_(std::move(order)), epoch_size_(order_->size()) {
    if (settings.drop_last && epoch_size_ < samples_per_step(settings)) {
      refuse_dropping_everything(settings, epoch_size_);
    }
  }

  StepPlan plan(int64_t epoch, int64_t cursor) override {
    if (is_over(cursor)) return {.next_cursor = cursor, .ends_epoch = true};
    const int64_t count = std::min(samples_per_step(settings_), epoch_size_ - cursor);
    const auto fill = [&](int64_t first, std::span<int64_t> keys) {
      order_->fill(epoch, first, keys);
    };
    return {.micro_batches = deal(settings_, {cursor, count}, fill),
            .samples = count,
            .next_cursor = cursor + count,
            .ends_epoch = is_over(cursor + count)};
  }

  std::optional<int64_t> steps_left(int64_t /*epoch*/, int64_t cursor) override {
    if (is_over(cursor)) return 0;
    return (epoch_size_ - cursor - smallest_step(settings_)) / samples_per_step(settings_) + 1;
  }

 private:
  [[nodiscard]] bool is_over(int64_t cursor) const {
    return epoch_size_ - cursor < smallest_step(settings_);
  }

  SamplerSettings settings_;
  std::unique_ptr<EpochOrder> order_;
  int64_t epoch_size_;
};

class StreamSampler final : public Sampler {
 public:
  StreamSampler(SamplerSettings settings, SampleSource source)
      : settings_(std::move(settings)), source_(std::move(source)) {}

  StepPlan plan(int64_t /*epoch*/, int64_t cursor) override {
    std::optional<Window> ahead = std::exchange(ahead_, std::nullopt);
    const Window now = ahead && ahead->start == cursor ? std::move(*ahead) : scan(cursor);
    const int64_t count = std::ssize(now.keys);
    if (count < smallest_step(settings_)) {
      if (cursor == 0 && count > 0) refuse_dropping_everything(settings_, count);
      return {.next_cursor = cursor, .ends_epoch = true};
    }
    // Only the next step's keys tell whether this one is the last. They are kept for that step.
    if (count == samples_per_step(settings_)) ahead_ = scan(now.end);
    const auto fill = [&](int64_t first, std::span<int64_t> keys) {
      std::copy_n(now.keys.begin() + first, keys.size(), keys.begin());
    };
    return {.micro_batches = deal(settings_, {0, count}, fill),
            .samples = count,
            .next_cursor = now.end,
            .ends_epoch = !ahead_ || std::ssize(ahead_->keys) < smallest_step(settings_)};
  }

  std::optional<int64_t> steps_left(int64_t /*epoch*/, int64_t /*cursor*/) override {
    return std::nullopt;
  }

 private:
  struct Window {
    int64_t start;
    int64_t end;
    std::vector<int64_t> keys;
  };

  [[nodiscard]] Window scan(int64_t cursor) const {
    Window window{cursor, cursor, std::vector<int64_t>(samples_per_step(settings_))};
    const size_t count = source_.scan(window.end, window.keys);
    if (count > window.keys.size()) {
      throw std::runtime_error("the stream's scan returned more keys than it was asked for");
    }
    if (count > 0 && window.end == cursor) {
      throw std::runtime_error("the stream's scan returned keys without moving its cursor");
    }
    window.keys.resize(count);
    return window;
  }

  SamplerSettings settings_;
  SampleSource source_;
  std::optional<Window> ahead_;
};

void check_batch_settings(const SamplerSettings& settings) {
  if (!settings.global_batch_size) return;
  if (settings.accumulate > 1) {
    throw UsageError(
        "--global-batch-size and --accumulate both set the samples in a step: drop --accumulate, "
        "and cap a micro-batch with --batch-size");
  }
  if (settings.frames) {
    throw UsageError(
        "--global-batch-size fixes the samples in a step, but with --data.frames their number "
        "varies: drop one of the two");
  }
}

// The first of the given options that a stream cannot serve, or null.
const char* option_that_needs_all_samples(const SamplerSettings& settings) {
  if (settings.subset) return "--data.subset";
  if (settings.frames) return "--data.frames";
  if (settings.draws.mix) return "--data.mix";
  if (settings.draws.balance_sources) return "--data.balance-sources";
  if (settings.draws.balance_classes) return "--data.balance-classes";
  return settings.draws.epoch_samples ? "--data.epoch-samples" : nullptr;
}

std::unique_ptr<EpochOrder> make_order(const SamplerSettings& settings, const SampleSource& source,
                                       const std::function<void(const std::string&)>& report) {
  if (!is_drawn(settings, source)) return std::make_unique<PlainOrder>(settings, source);
  std::vector<Pool> pools = make_pools(settings, source);
  if (report) report(describe_epoch(pools, epoch_size(settings, pools)));
  return std::make_unique<DrawnOrder>(settings, std::move(pools), source.weights);
}

}  // namespace

bool is_drawn(const SamplerSettings& settings, const SampleSource& source) {
  const DrawSettings& draws = settings.draws;
  return !source.weights.empty() || draws.mixes() || draws.balance_classes || draws.epoch_samples;
}

std::unique_ptr<Sampler> make_sampler(const SamplerSettings& settings, SampleSource source,
                                      const std::function<void(const std::string&)>& report) {
  check_batch_settings(settings);
  if (source.samples == DSH_STREAM) {
    if (const char* option = option_that_needs_all_samples(settings)) {
      throw UsageError(std::string(option) +
                       " needs to know all samples, and this data is a stream: drop the option");
    }
    return std::make_unique<StreamSampler>(settings, std::move(source));
  }
  if (settings.subset && *settings.subset > source.samples) {
    throw UsageError("--data.subset asks for " + std::to_string(*settings.subset) +
                     " samples, and the data has " + std::to_string(source.samples) + ": lower it");
  }
  std::unique_ptr<EpochOrder> order = make_order(settings, source, report);
  if (!settings.frames) return std::make_unique<FixedSampler>(settings, std::move(order));
  if (std::ssize(source.lengths) != source.samples) {
    throw UsageError(
        "--data.frames needs each sample's length, and this data gives none: drop the option, or "
        "use data with lengths");
  }
  return make_length_sampler(settings, source, std::move(order));
}

}  // namespace dshost
