#include "core/loop/fit_loop.hpp"

namespace dshost {

FitLoop::FitLoop(const Parts& parts)
    : parts_(parts),
      context_(parts.context),
      state_(context_.state),
      limits_(context_.settings),
      stop_at_step_(context_.settings.find<int64_t>("stop-at-step")),
      epoch_limit_(
          BatchLimit(context_.settings, "limit-train-batches").of(parts.loader.steps_left(0, 0))),
      validate_every_(context_.settings.find<int64_t>("val-every")),
      validate_every_epochs_(context_.settings.get<int64_t>("val-every-epochs")),
      log_every_(context_.settings.get<int64_t>("log-every")) {
  plan();
  context_.publish_progress();
}

Outcome FitLoop::run(bool resumed) {
  unsaved_ = !resumed;
  if (resumed) resumable_step_ = state_.step;
  if (!resumed && parts_.validation != nullptr) {
    parts_.validation->check_sanity(context_.settings.get<int64_t>("sanity-batches"));
  }
  context_.agree_on_suspending();

  Outcome outcome = settle_boundary();
  throughput_.restart_clock(monotonic_ns());
  while (outcome == Outcome::kGoesOn) {
    train_step();
    outcome = settle_boundary();
  }
  if (steps_waited_for_ > 0) {
    context_.host.debug(c10::str("waited for the device after ", steps_waited_for_, " steps"));
  }
  context_.events.enter(Activity::kSaving);
  parts_.writer.wait();
  return outcome;
}

void FitLoop::train_step() {
  Events& events = context_.events;
  if (!std::exchange(state_.epoch_started, true)) events.emit({.type = DSH_EVENT_EPOCH_START});
  events.emit({.type = DSH_EVENT_STEP_START});

  events.enter(Activity::kLoadingBatch);
  const StepBatches step = parts_.loader.load(state_.epoch, state_.cursor);
  bool updated = parts_.trainer.step(step, /*makes_row=*/(state_.step + 1) % log_every_ == 0);
  events.enter(Activity::kHandlingEvent);

  state_.cursor = step.next_cursor;
  state_.samples += step.samples;
  ++state_.epoch_step;
  state_.epoch_end_due = step.ends_epoch || (epoch_limit_ && state_.epoch_step >= *epoch_limit_);
  unsaved_ = true;
  context_.publish_progress();

  const uint32_t earlier_requests = context_.requests.agreed();
  context_.requests.agree(std::exchange(state_.held_requests, 0));
  events.emit({.type = DSH_EVENT_STEP_END, .flags = updated ? 0 : uint32_t{DSH_FLAG_SKIPPED}});
  parts_.writer.poll();
  parts_.files.watch();
  if (!parts_.trainer.is_settled() && is_anything_due()) updated = settle_step(earlier_requests);
  throughput_.count_step(step.samples, monotonic_ns());

  state_.validation_due = updated && validate_every_ && state_.step % *validate_every_ == 0;
  if (updated && state_.step % log_every_ == 0) record_training_row(0);
}

// All that a boundary can do rests on the last step's verdict. Every rank answers this alike.
bool FitLoop::is_anything_due() const {
  return state_.step % log_every_ == 0 ||
         (validate_every_ && state_.step % *validate_every_ == 0) || state_.epoch_end_due ||
         is_complete() || state_.step == stop_at_step_ ||
         context_.requests.is_agreed(~Requests::kFinal);
}

// What was asked for in the belief that the step was an update waits for one that is.
bool FitLoop::settle_step(uint32_t earlier_requests) {
  ++steps_waited_for_;
  const uint32_t later_requests = context_.requests.agreed() & ~earlier_requests;
  if (parts_.trainer.settle()) return true;
  state_.held_requests |= context_.requests.take(later_requests & ~Requests::kFinal);
  return false;
}

// What is due is part of the state, so a boundary that a stop cuts short is settled after resuming.
Outcome FitLoop::settle_boundary() {
  if (context_.requests.take(Requests::kCheckData) != 0) parts_.files.check();
  bool settled = validate_if_due();
  if (settled) {
    end_epoch_if_due();
    settled = validate_if_due();  // a listener may have asked for the end of the run just now
  }

  Outcome outcome = Outcome::kGoesOn;
  if (settled && is_complete()) {
    outcome = Outcome::kFinished;
  } else if (context_.requests.is_agreed(DSH_REQUEST_SUSPEND) || state_.step == stop_at_step_) {
    outcome = Outcome::kSuspended;
  }
  save_if_due(outcome, !settled);
  return outcome;
}

// Returns false if the run must suspend first.
bool FitLoop::validate_if_due() {
  Requests& requests = context_.requests;
  state_.stopped_early |= requests.take(DSH_REQUEST_FINISH) != 0;
  state_.epoch_end_due |= state_.epoch_started && requests.take(DSH_REQUEST_END_EPOCH) != 0;
  state_.validation_due |= requests.take(DSH_REQUEST_VALIDATE) != 0 ||
                           (state_.epoch_end_due && !validate_every_ &&
                            (state_.epoch + 1) % validate_every_epochs_ == 0);
  if (is_complete()) record_training_row(DSH_FLAG_CLOSING);

  if ((state_.validation_due || is_complete()) && parts_.validation != nullptr &&
      state_.validated_step != state_.step) {
    const uint32_t flags = state_.validation_due ? 0 : uint32_t{DSH_FLAG_CLOSING};
    if (requests.is_agreed(DSH_REQUEST_SUSPEND) || !parts_.validation->evaluate(flags))
      return false;
    state_.validated_step = state_.step;
    unsaved_ = true;
    throughput_.restart_clock(monotonic_ns());
    return validate_if_due();  // to take up what its listeners asked for
  }
  state_.validation_due = false;
  return true;
}

void FitLoop::end_epoch_if_due() {
  if (!std::exchange(state_.epoch_end_due, false)) return;
  ++state_.epoch;
  state_.epoch_step = 0;
  state_.cursor = 0;
  state_.epoch_started = false;
  unsaved_ = true;
  context_.publish_progress();
  context_.events.emit({.type = DSH_EVENT_EPOCH_END});
}

bool FitLoop::is_complete() const {
  return state_.stopped_early ||
         limits_.reached(state_.step, state_.epoch + (state_.epoch_end_due ? 1 : 0));
}

void FitLoop::record_training_row(uint32_t flags) {
  if (!std::exchange(state_.row_due, false)) return;
  Row row = parts_.trainer.take_row();
  row.insert(state_.step_values.begin(), state_.step_values.end());
  const double flops_per_weight = parts_.network.traits().flops_per_weight;
  if (flops_per_weight > 0) row["flops"] = flops_per_weight * state_.loss_weight;
  if (const double rate = throughput_.take_recent(); rate > 0)
    row["time/samples_per_second"] = rate;
  unsaved_ = true;
  context_.record(DSH_SPLIT_TRAIN, row, flags);
}

void FitLoop::save_if_due(Outcome outcome, bool interrupted) {
  // Saves that were asked of an unsettled boundary stay asked for, and replace this one later.
  std::optional<uint32_t> reasons =
      interrupted ? uint32_t{DSH_REQUEST_SUSPEND}
                  : context_.requests.take_save(outcome == Outcome::kFinished,
                                                outcome == Outcome::kSuspended);
  if (!reasons || !unsaved_) return;
  // This save replaces any earlier one of its step, which may be all that the run can resume from.
  if (resumable_step_ == state_.step) *reasons &= ~uint32_t{DSH_REQUEST_WEIGHTS_ONLY};
  if ((*reasons & DSH_REQUEST_WEIGHTS_ONLY) == 0) resumable_step_ = state_.step;
  parts_.checkpointer.save(*reasons);
  unsaved_ = false;
}

void FitLoop::plan() {
  const auto steps_in_epoch = [&](int64_t cursor, int64_t done) -> std::optional<int64_t> {
    const std::optional<int64_t> left = parts_.loader.steps_left(state_.epoch, cursor);
    return tighter(left, epoch_limit_ ? std::optional(*epoch_limit_ - done) : std::nullopt);
  };
  const std::optional<int64_t> per_epoch = steps_in_epoch(0, 0);
  // With --data.drop-last and more ranks than before, what is left may no longer fill a step.
  state_.epoch_end_due |=
      state_.epoch_step > 0 && steps_in_epoch(state_.cursor, state_.epoch_step).value_or(1) <= 0;
  std::optional<int64_t> steps = limits_.steps;
  std::optional<int64_t> epochs = limits_.epochs;
  if (per_epoch && limits_.epochs) {
    const int64_t in_this_epoch =
        state_.epoch_end_due ? 0 : *steps_in_epoch(state_.cursor, state_.epoch_step);
    // A huge --max-epochs is how people say "for ever", and must not overflow.
    const double later =
        static_cast<double>(*limits_.epochs - state_.epoch - 1) * static_cast<double>(*per_epoch);
    steps = tighter(
        steps, state_.step + std::max<int64_t>(
                                 0, in_this_epoch + static_cast<int64_t>(std::min(later, 1e18))));
  }
  if (per_epoch && limits_.steps) epochs = tighter(epochs, (*limits_.steps - 1) / *per_epoch + 1);

  context_.progress.steps_per_epoch = per_epoch.value_or(0);
  context_.progress.planned_steps = steps.value_or(0);
  for (Optimizer& optimizer : parts_.trainer.optimizers()) {
    optimizer.plan(steps.value_or(0), epochs.value_or(0), parts_.length_may_differ);
  }
}

}  // namespace dshost
