#include "core/inspect/recheck.hpp"

#include "core/inspect/batch_notes.hpp"
#include "core/inspect/recent_values.hpp"
#include "core/model/buffer_backup.hpp"
#include "core/run/generators.hpp"

namespace dshost {
namespace {

// Enough for one fault in any attempt, with two sound ones after it.
constexpr int kMostAttempts = 4;
constexpr int64_t kStepsBetweenComparisons = 100;
// A loss that has doubled is as remarkable as a norm that has grown tenfold.
constexpr double kLeastUnitOfLoss = 0.1;

RecentValues recent(LoopState& state, const std::string& name, int32_t pass) {
  return RecentValues(state.recent[name + "/" + std::to_string(pass)]);
}

bool are_same(const StepNumbers& one, const StepNumbers& other) {
  const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  return same(one.sums.loss, other.sums.loss) && same(one.squares, other.squares);
}

}  // namespace

void Recheck::run(int32_t pass, const Attempt& attempt) {
  if (pass == 0 && uses_.state.step % kStepsBetweenComparisons == 0) compare_replicas();
  BatchNotes notes;
  accept(uses_.config.rechecks ? repeat_while_doubtful(pass, attempt, notes) : attempt(nullptr),
         pass, notes);
}

void Recheck::compare_replicas() {
  if (!uses_.config.rechecks) return;
  std::vector<at::Tensor> state;
  for (Optimizer& optimizer : uses_.optimizers) {
    for (const Optimizer::Member& member : optimizer.members()) {
      state.insert(state.end(), member.slots.begin(), member.slots.end());
    }
  }
  replicas_.compare(state);
}

StepNumbers& Recheck::repeat_while_doubtful(int32_t pass, const Attempt& attempt,
                                            BatchNotes& notes) {
  const BufferBackup buffers(uses_.weights);
  const std::vector<at::Tensor> generators = generator_states(uses_.weights.device());
  const Meters meters = uses_.meters;
  StepNumbers* numbers = &attempt(&notes);
  // A fault may have reached one rank's copy of the sums, and no other's.
  for (int attempts = 2; uses_.ranks.any(is_doubtful(*numbers, pass)); ++attempts) {
    // A corrupt weight would give the same result twice, and so pass for bad data.
    compare_replicas();
    const StepNumbers earlier = *numbers;
    const BatchNotes earlier_notes = std::exchange(notes, {});
    uses_.weights.strategy().call(&dsh_strategy::end_pass, pass, 0);
    buffers.restore();
    set_generator_states(uses_.weights.device(), generators);
    uses_.meters = meters;
    numbers = &attempt(&notes);
    const std::string culprits = ranks_that_differ(earlier_notes, notes, uses_.ranks);
    if (culprits.empty() && !uses_.ranks.any(!are_same(earlier, *numbers))) break;
    report_fault(culprits, attempts);
  }
  replicas_.note_weights();
  return *numbers;
}

void Recheck::report_fault(const std::string& culprits, int attempts) const {
  const std::string fault = c10::str(
      "step ", uses_.state.step + 1, " gave another result when it was run again, which points to ",
      culprits.empty() ? "the sum over ranks" : "the device of " + culprits);
  if (attempts == kMostAttempts) {
    throw std::runtime_error(fault +
                             ", unless the model never gives the same result twice and needs "
                             "--recheck off");
  }
  uses_.ranks.warn_once(fault + ". The earlier attempt is discarded");
  ++uses_.state.faulty_attempts;
}

// Empty for an ordinary step.
std::string Recheck::oddity_of(const StepNumbers& numbers, int32_t pass) const {
  if (numbers.sums.weight == 0) return "";
  if (!numbers.loss_is_finite()) return "a loss that is not finite";
  if (!std::isfinite(numbers.norm)) return "a gradient that is not finite";
  const double factor = uses_.config.spike_factor;
  if (recent(uses_.state, "loss", pass).is_spike(numbers.mean_loss(), factor, kLeastUnitOfLoss)) {
    return c10::str("a loss of ", numbers.mean_loss(), ", far above the recent ones");
  }
  if (recent(uses_.state, "norm", pass).is_spike(numbers.norm, factor, 1)) {
    return c10::str("a gradient norm of ", numbers.norm, ", far above the recent ones");
  }
  return "";
}

// Without a range, a run's first steps could be anything.
bool Recheck::is_doubtful(const StepNumbers& numbers, int32_t pass) const {
  return !recent(uses_.state, "loss", pass).has_range() || !oddity_of(numbers, pass).empty();
}

void Recheck::accept(StepNumbers& numbers, int32_t pass, const BatchNotes& notes) const {
  const bool is_finite = numbers.verdict() == Verdict::kUpdate;
  const bool may_be_the_scale = numbers.verdict() == Verdict::kOverflow &&
                                uses_.config.first_loss_scale && uses_.state.loss_scale > 1;
  const std::string oddity = may_be_the_scale ? "" : oddity_of(numbers, pass);
  numbers.is_skipped_spike = is_finite && !oddity.empty() && uses_.config.skips_spikes;
  if (!oddity.empty() && (uses_.config.rechecks || numbers.is_skipped_spike)) {
    const std::vector<std::string>& losses = uses_.weights.config().losses;
    std::string text = c10::str("step ", uses_.state.step + 1, " has ", oddity,
                                losses.size() > 1 ? ", for '" + losses[pass] + "'" : "",
                                numbers.is_skipped_spike ? ", and that update is skipped" : "");
    if (uses_.config.rechecks) {
      text += c10::str(". The same happened when it was run again, which points to the data",
                       replicas_.has_replicas() ? " or the model" : ", the model or a weight",
                       "; look at ", worst_samples(notes, uses_.ranks));
    }
    uses_.ranks.warn_once(text);
  }
  // Skipped spikes count too, or a lasting change in the data would be skipped for ever.
  if (!is_finite) return;
  recent(uses_.state, "loss", pass).add(numbers.mean_loss());
  recent(uses_.state, "norm", pass).add(numbers.norm);
}

}  // namespace dshost
