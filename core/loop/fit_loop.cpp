#include "core/loop/fit_loop.hpp"

namespace dshost {

FitLoop::FitLoop(const Uses& uses, double flops_per_weight)
    : uses_(uses),
      state_(uses.progress.state),
      flops_per_weight_(flops_per_weight),
      epoch_limit_(uses.config.batch_limits[DSH_SPLIT_TRAIN].of(uses.loader.steps_left(0, 0))) {}

bool FitLoop::run(bool resumed) {
  unsaved_ = !resumed;
  if (resumed) resumable_step_ = state_.step;
  if (!resumed && uses_.validation != nullptr)
    uses_.validation->check_sanity(uses_.config.sanity_batches);
  uses_.exchange.agree_on_suspending();

  throughput_.restart_clock(monotonic_ns());
  Action action = action_at(state_);
  while (carry_out(action)) action = action_at(state_);

  if (steps_waited_for_ > 0) {
    uses_.host.debug(c10::str("waited for the device after ", steps_waited_for_, " steps"));
  }
  uses_.events.enter(Activity::kSaving);
  uses_.writer.wait();
  return action == Action::kFinish;
}

Action FitLoop::action_at(const Position& position) const {
  return next_action(position, uses_.requests.agreed(), uses_.config, uses_.validation != nullptr);
}

bool FitLoop::carry_out(Action action) {
  Requests& requests = uses_.requests;
  switch (action) {
    case Action::kCheckData:
      requests.take(Requests::kCheckData);
      uses_.files.check();
      break;
    case Action::kStopEarly:
      requests.take(DSH_REQUEST_FINISH);
      state_.stopped_early = true;
      break;
    case Action::kCutEpochShort:
      requests.take(DSH_REQUEST_END_EPOCH);
      state_.epoch_end_due = true;
      break;
    case Action::kScheduleValidation:
      requests.take(DSH_REQUEST_VALIDATE);
      state_.validation_due = true;
      break;
    case Action::kLogRow:
    case Action::kLogClosingRow:
      log_row(action == Action::kLogRow ? 0 : uint32_t{DSH_FLAG_CLOSING});
      break;
    case Action::kValidate:
    case Action::kValidateClosing:
      if (validate(action == Action::kValidate ? 0 : uint32_t{DSH_FLAG_CLOSING})) break;
      save_if_due(Action::kSuspendBeforeValidation);
      return false;
    case Action::kEndEpoch:
      end_epoch();
      break;
    case Action::kSaveAndStep:
      save_if_due(action);
      [[fallthrough]];
    case Action::kStep:
      train_step();
      break;
    case Action::kFinish:
    case Action::kSuspend:
    case Action::kSuspendBeforeValidation:
      save_if_due(action);
      return false;
  }
  return true;
}

void FitLoop::train_step() {
  Events& events = uses_.events;
  if (!std::exchange(state_.epoch_started, true)) events.emit({.type = DSH_EVENT_EPOCH_START});
  events.emit({.type = DSH_EVENT_STEP_START});
  events.enter(Activity::kLoadingBatch);
  const StepBatches step = uses_.loader.load(state_.epoch, state_.cursor);
  bool updated =
      uses_.steps.run(step, /*makes_row=*/(state_.step + 1) % uses_.config.log_every == 0);
  events.enter(Activity::kHandlingEvent);

  state_.cursor = step.next_cursor;
  state_.samples += step.samples;
  ++state_.epoch_step;
  state_.epoch_end_due = step.ends_epoch || (epoch_limit_ && state_.epoch_step >= *epoch_limit_);
  unsaved_ = true;
  uses_.progress.publish();

  const uint32_t earlier_requests = uses_.requests.agreed();
  uses_.requests.agree(std::exchange(state_.held_requests, 0));
  events.emit({.type = DSH_EVENT_STEP_END, .flags = updated ? 0 : uint32_t{DSH_FLAG_SKIPPED}});
  uses_.writer.poll();
  uses_.files.watch();

  note_step(state_, uses_.config, updated);
  // Everything but the next step rests on this one's verdict.
  if (uses_.steps.awaits_verdict() && action_at(state_) != Action::kStep) {
    note_step(state_, uses_.config, confirm_update(earlier_requests));
  }
  throughput_.count_step(step.samples, monotonic_ns());
}

// What was asked for in the belief that the step was an update waits for one that is.
bool FitLoop::confirm_update(uint32_t earlier_requests) {
  ++steps_waited_for_;
  const uint32_t later_requests = uses_.requests.agreed() & ~earlier_requests;
  if (uses_.steps.wait_for_verdict()) return true;
  state_.held_requests |= uses_.requests.take(later_requests & ~Requests::kFinal);
  return false;
}

void FitLoop::log_row(uint32_t flags) {
  state_.logs_row = state_.has_unlogged_steps = false;
  Row row = uses_.steps.take_row();
  row.insert(state_.step_values.begin(), state_.step_values.end());
  if (flops_per_weight_ > 0) row["flops"] = flops_per_weight_ * state_.loss_weight;
  if (const double rate = throughput_.take_recent(); rate > 0)
    row["time/samples_per_second"] = rate;
  unsaved_ = true;
  uses_.progress.publish_row(uses_.events, DSH_SPLIT_TRAIN, row, flags);
}

// Returns false if a stop has cut it short. It then stays due.
bool FitLoop::validate(uint32_t flags) {
  if (!uses_.validation->evaluate(flags)) return false;
  state_.validated_step = state_.step;
  unsaved_ = true;
  throughput_.restart_clock(monotonic_ns());
  return true;
}

void FitLoop::end_epoch() {
  ++state_.epoch;
  state_.epoch_step = 0;
  state_.cursor = 0;
  state_.epoch_started = state_.epoch_end_due = false;
  unsaved_ = true;
  uses_.progress.publish();
  uses_.events.emit({.type = DSH_EVENT_EPOCH_END});
}

void FitLoop::save_if_due(Action action) {
  // Before a validation, the saves that were asked for stay asked for, and replace this one later.
  const bool is_cut_short = action == Action::kSuspendBeforeValidation;
  state_.validation_due = is_cut_short && is_validation_due(state_, uses_.config);
  std::optional<uint32_t> reasons = DSH_REQUEST_SUSPEND;
  if (!is_cut_short)
    reasons = uses_.requests.take_save(action == Action::kFinish, action == Action::kSuspend);
  if (!reasons || !unsaved_) return;
  // This save replaces any earlier one of its step, which may be all that the run can resume from.
  if (resumable_step_ == state_.step) *reasons &= ~uint32_t{DSH_REQUEST_WEIGHTS_ONLY};
  if ((*reasons & DSH_REQUEST_WEIGHTS_ONLY) == 0) resumable_step_ = state_.step;
  uses_.checkpointer.save(*reasons);
  unsaved_ = false;
}

void FitLoop::plan(bool length_may_differ) {
  const auto steps_in_epoch = [&](int64_t cursor, int64_t done) -> std::optional<int64_t> {
    const std::optional<int64_t> left = uses_.loader.steps_left(state_.epoch, cursor);
    return tighter(left, epoch_limit_ ? std::optional(*epoch_limit_ - done) : std::nullopt);
  };
  const std::optional<int64_t> per_epoch = steps_in_epoch(0, 0);
  // With --data.drop-last and more ranks than before, what is left may no longer fill a step.
  state_.epoch_end_due |=
      state_.epoch_step > 0 && steps_in_epoch(state_.cursor, state_.epoch_step).value_or(1) <= 0;
  const Limits& limits = uses_.config.limits;
  std::optional<int64_t> steps = limits.steps;
  std::optional<int64_t> epochs = limits.epochs;
  if (per_epoch && limits.epochs) {
    const int64_t in_this_epoch =
        state_.epoch_end_due ? 0 : *steps_in_epoch(state_.cursor, state_.epoch_step);
    // A huge --max-epochs is how people say "for ever", and must not overflow.
    const double later =
        static_cast<double>(*limits.epochs - state_.epoch - 1) * static_cast<double>(*per_epoch);
    steps = tighter(
        steps, state_.step + std::max<int64_t>(
                                 0, in_this_epoch + static_cast<int64_t>(std::min(later, 1e18))));
  }
  if (per_epoch && limits.steps) epochs = tighter(epochs, (*limits.steps - 1) / *per_epoch + 1);

  uses_.progress.published.steps_per_epoch = per_epoch.value_or(0);
  uses_.progress.published.planned_steps = steps.value_or(0);
  for (Optimizer& optimizer : uses_.steps.optimizers()) {
    const std::string news =
        optimizer.plan(steps.value_or(0), epochs.value_or(0), length_may_differ);
    if (!news.empty()) uses_.host.info(news);
  }
  uses_.progress.publish();
}

}  // namespace dshost
