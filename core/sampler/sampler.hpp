// Which samples each rank takes in each step: a pure function of settings, epoch and cursor.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/sampler/key_set.hpp"

namespace dshost {

struct MicroBatch {
  std::vector<int64_t> keys;  // never empty
  // This rank has nothing for this slot, and the keys are those that rank 0 has in it.
  bool filler = false;
  int64_t first_draw = 0;  // the keys' numbers among the epoch's draws count up from this
};

struct StepPlan {
  std::vector<MicroBatch> micro_batches;  // as many on every rank; none if the epoch is over
  int64_t samples = 0;                    // on all ranks, without fillers
  int64_t next_cursor = 0;
  bool ends_epoch = false;
};

// The options --data.mix, --data.balance-* and --data.epoch-samples.
struct DrawSettings {
  std::optional<std::string> mix;
  std::optional<double> balance_sources;
  std::optional<double> balance_classes;
  std::optional<int64_t> epoch_samples;

  [[nodiscard]] bool mixes() const { return mix || balance_sources; }
};

struct SamplerSettings {
  int32_t rank = 0;
  int32_t world_size = 1;
  uint64_t seed = 0;
  bool shuffle = false;
  int64_t batch_size = 1;
  int64_t accumulate = 1;
  // A step takes `accumulate` batches for each of this many ranks, by default `world_size`.
  std::optional<int64_t> step_ranks;
  std::optional<int64_t> global_batch_size;
  std::optional<int64_t> subset;
  bool drop_last = false;
  std::optional<int64_t> frames;
  int64_t grid = 1;
  bool rising = false;
  // Micro-batches are cut by `batch_size` alone, and dealt to the ranks in turn.
  bool is_invariant = false;
  DrawSettings draws;

  [[nodiscard]] int64_t batches_per_step() const {
    return accumulate * step_ranks.value_or(world_size);
  }
};

struct SampleSource {
  int64_t samples = 0;               // or DSH_STREAM
  std::span<const int32_t> lengths;  // empty if the data gives none
  // Streams only: fills the keys from the cursor on, moves the cursor, returns how many there were.
  std::function<size_t(int64_t& cursor, std::span<int64_t> keys)> scan;

  // Each is empty if the data gives none.
  std::span<const double> weights;
  std::span<const int32_t> classes;
  std::span<const NamedKeys> sources;

  std::optional<KeySet> only;  // one validation or test set, in place of all samples
  // What an error calls a sample.
  std::function<std::string(int64_t key)> describe = [](int64_t key) {
    return "sample " + std::to_string(key);
  };
};

// Whether epochs are drawn, in place of holding each sample once.
bool is_drawn(const SamplerSettings& settings, const SampleSource& source);

// A cursor is a position in an epoch that does not depend on the number of ranks: a count of
// samples, an index into the list of batches (with `frames`), or a stream's own. Epochs start at 0.
class Sampler {
 public:
  virtual ~Sampler() = default;
  virtual StepPlan plan(int64_t epoch, int64_t cursor) = 0;
  // Steps from the cursor to the end of the epoch; nothing for a stream.
  virtual std::optional<int64_t> steps_left(int64_t epoch, int64_t cursor) = 0;
};

// Throws UsageError for settings that contradict each other or the source. If epochs are drawn, it
// tells `report` what they hold.
std::unique_ptr<Sampler> make_sampler(const SamplerSettings& settings, SampleSource source,
                                      const std::function<void(const std::string&)>& report = {});

}  // namespace dshost
