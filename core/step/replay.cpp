#include "core/step/replay.hpp"

#include <algorithm>
#include <bit>

#include "core/step/replay_check.hpp"

namespace dshost {
namespace {

// Libraries set themselves up in the first. The other two are traced, and must agree.
constexpr int64_t kWarmUpSteps = 3;
constexpr int64_t kChecks = 2;
// A kind of step that stays away for longer than this is rare, and its warm-up starts again.
constexpr int64_t kLongestAbsence = 64;
constexpr int64_t kMostGraphs = 8;
// Audits come after 16, 64, 256 and 1,024 replays, and then at this interval.
constexpr uint64_t kFirstAudit = 16;
constexpr uint64_t kReplaysBetweenAudits = 4096;

std::string shapes_of(const std::vector<Batch>& batches) {
  std::string text;
  const auto add = [&](int64_t number) { text.append(std::to_string(number)).push_back(' '); };
  for (const Batch& batch : batches) {
    add(batch.filler ? -1 : std::ssize(batch.keys));
    for (size_t i = 0; i < batch.tensors.size(); ++i) {
      const at::Tensor& tensor = batch.tensors[i];
      text.append(batch.names[i]).append(c10::toString(tensor.scalar_type()));
      std::ranges::for_each(tensor.sizes(), add);
      std::ranges::for_each(tensor.strides(), add);
    }
    text += ';';
  }
  return text;
}

}  // namespace

Replay::Replay(const Uses& uses, bool insists)
    : uses_(uses), insists_(insists), graphs_(uses.device.graphs().value()) {}

Replay::~Replay() {
  uses_.ranks.host().debug(c10::str("replayed ", replays_, " of ", steps_, " steps"));
}

StepInFlight Replay::run(const StepBatches& step) {
  if (steps_++ == 0) first_step_ = uses_.progress.state.step;
  if (has_given_up_) return run_eagerly(step);
  const std::string shapes = shapes_of(step.batches);
  Kind& kind = kind_of(step, shapes);
  const bool fits = shapes == kind.shapes;

  if (kind.checks_passed < kChecks) {
    const bool is_rare = !kind.graph && (step.ends_epoch || !has_room_for_a_graph());
    if (is_rare || gives_up_for(fits ? ""
                                     : "on several ranks, steps with equal numbers of samples "
                                       "must have batches of equal shapes")) {
      return run_eagerly(step);
    }
    return kind.eager_steps < kWarmUpSteps ? warm_up(kind, step) : check(kind, step);
  }
  ++kind.replays;
  if (!fits) return run_eagerly(step);
  if (is_audit_due(kind)) return audit(kind, step);
  ++replays_;
  uses_.events.enter(Activity::kUpdating);
  return kind.graph->replay(step.batches);
}

Replay::Kind& Replay::kind_of(const StepBatches& step, const std::string& shapes) {
  std::erase_if(kinds_, [&](const auto& entry) {
    return !entry.second.graph && steps_ - entry.second.last_seen > kLongestAbsence;
  });
  const bool alone = uses_.ranks.size() == 1;
  const auto [entry, is_new] =
      kinds_.try_emplace(alone ? shapes : c10::str(step.samples, " in ", step.batches.size()));
  if (is_new) entry->second.shapes = shapes;
  entry->second.last_seen = steps_;
  return entry->second;
}

bool Replay::has_room_for_a_graph() const {
  const auto has_graph = [](const auto& entry) { return entry.second.graph.has_value(); };
  return std::ranges::count_if(kinds_, has_graph) < kMostGraphs;
}

// Most steps that cannot be replayed show it here, before any has been run more than once.
StepInFlight Replay::warm_up(Kind& kind, const StepBatches& step) {
  if (++kind.eager_steps == 1) return run_eagerly(step);
  std::string difference;
  StepInFlight queued = run_traced(kind, step, difference);
  if (kind.eager_steps == kWarmUpSteps) gives_up_for(difference);
  return queued;
}

StepInFlight Replay::check(Kind& kind, const StepBatches& step) {
  const bool is_first = !kind.graph;
  const std::string failure = is_first ? uses_.ranks.first_reason(capture(kind, step)) : "";
  std::string other_calls;
  const auto run_traced_step = [&] { return run_traced(kind, step, other_calls); };
  ReplayCheck check = failure.empty()
                          ? check_replay(
                                uses_.ranks, uses_.device, uses_.sequence,
                                [&] { return kind.graph->replay(step.batches); }, run_traced_step)
                          : ReplayCheck{.eager = run_traced_step(), .difference = failure};
  // The eager step is no way out if the capture's false progress has left its mark on the model.
  if (is_first && !other_calls.empty()) {
    throw std::runtime_error(
        "capturing a step has changed the model: now " + other_calls +
        ". Replay needs it to run the same operations in every step; pass --replay off");
  }
  if (gives_up_for(other_calls.empty() ? check.difference : other_calls))
    return std::move(check.eager);
  // A step that is skipped shows nothing of the update.
  if (check.eager.readback->numbers().verdict() == Verdict::kUpdate) ++kind.checks_passed;
  kind.sound_until = uses_.progress.state.step;
  return std::move(check.eager);
}

std::string Replay::capture(Kind& kind, const StepBatches& step) {
  try {
    kind.graph.emplace(
        StepGraph::Uses{uses_.ranks, uses_.progress.published, uses_.requests, uses_.sequence},
        graphs_, step.batches);
    return "";
  } catch (const std::exception& error) {
    const std::string text = error.what();
    uses_.ranks.host().debug(text);
    return "the step could not be captured: " + text.substr(0, text.find('\n'));
  }
}

bool Replay::is_audit_due(const Kind& kind) const {
  const auto replays = static_cast<uint64_t>(kind.replays);
  const bool is_power_of_four = std::has_single_bit(replays) && std::countr_zero(replays) % 2 == 0;
  const LoopState& state = uses_.progress.state;
  // The model has been called in between, and may have changed its ways.
  const bool follows_a_boundary = kind.boundary != std::pair(state.epoch, state.validated_step);
  // The very last step may be short, and so of another kind. Skipped steps shorten a run that is
  // limited by epochs, and no other.
  const int64_t last_but_one = uses_.progress.published.planned_steps - 1;
  const bool ends_the_run = state.step + 1 == last_but_one || first_step_ + steps_ == last_but_one;
  return (is_power_of_four && replays >= kFirstAudit) || replays % kReplaysBetweenAudits == 0 ||
         follows_a_boundary || ends_the_run;
}

// It is too late to fall back: the steps since the last audit may have been wrong.
StepInFlight Replay::audit(Kind& kind, const StepBatches& step) {
  std::string difference;
  StepInFlight queued = run_traced(kind, step, difference);
  if (!difference.empty()) {
    throw std::runtime_error(c10::str(
        "the steps after step ", kind.sound_until, " were replayed, and may be wrong: now ",
        difference,
        ". Replay needs every plugin to run the same operations in every step. Pass --replay off, ",
        "and start again or resume from a checkpoint that is no later than that step"));
  }
  kind.sound_until = uses_.progress.state.step;
  return queued;
}

StepInFlight Replay::run_eagerly(const StepBatches& step) {
  return uses_.sequence.queue(step.batches);
}

StepInFlight Replay::run_traced(Kind& kind, const StepBatches& step, std::string& difference) {
  StepInFlight queued;
  StepTrace trace = StepTrace::of(uses_.device.get(), [&] { queued = run_eagerly(step); });
  trace.add_call("metrics(" + queued.queued->meters.describe_known_parts() + ")");
  if (kind.trace) difference = trace.difference_from(*kind.trace);
  kind.trace = std::move(trace);
  kind.boundary = {uses_.progress.state.epoch, uses_.progress.state.validated_step};
  return queued;
}

// Collective. If any rank has a reason, this ends replay for the run, and the life of every Kind.
bool Replay::gives_up_for(const std::string& own_reason) {
  const std::string reason = uses_.ranks.first_reason(own_reason);
  if (reason.empty()) return false;
  if (insists_) {
    throw std::runtime_error("--replay on is not possible: " + reason);
  }
  uses_.ranks.warn_once("steps run eagerly from here on, since " + reason);
  has_given_up_ = true;
  kinds_.clear();
  return true;
}

}  // namespace dshost
