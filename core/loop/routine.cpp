#include "core/loop/routine.hpp"

#include "core/run/generators.hpp"

namespace dshost {
namespace {

// The generators are the routine's, whatever the builder or other plugins do with them.
template <class Body>
void sparing_generators(c10::Device device, const Body& body) {
  const std::vector<at::Tensor> states = generator_states(device);
  body();
  set_generator_states(device, states);
}

}  // namespace

Routine::Routine(Session& run, bool resumes)
    : run_(&run),
      table_(require_interface<dsh_routine>(run.plugins.of_kind("model"), DSH_ROUTINE)),
      loop_(*this, run.ranks.host(), make_loop(resumes)) {
  if (run.config.model.trains && run.config.step.replay == Wish::kOn) {
    if (!run.device.graphs()) {
      throw UsageError("--replay on is not possible: the accelerator '" +
                       run.device.accelerator().instance().name +
                       "' cannot capture steps as CUDA graphs in this run");
    }
    replay_.emplace(run.ranks, run.device, run.events, run.progress, run.requests);
  }
  run.events.enter(Activity::kBuilding);
  table_.call(&dsh_routine::set_up, static_cast<const dsh_loop*>(&loop_));
  sparing_generators(run.device.get(), [&] { run.weights.build(run.plugins, run.config.seed); });
  gradients_.emplace(RoutineGradients::Uses{run.config.step, run.ranks, run.events,
                                            run.progress.state, run.requests, run.exchange,
                                            run.weights, run.training_meters});
  if (run.config.model.is_invariant) replicas_.emplace(run.weights, run.ranks);
}

dsh_loop Routine::make_loop(bool resumes) const {
  LoopState& state = run_->progress.state;
  return {.size = DSH_LOOP_SIZE,
          .resumes = resumes ? 1 : 0,
          .rendezvous = &run_->job.rendezvous,
          .loss_scale = &state.loss_scale,
          .updates_at_this_scale = &state.updates_at_this_scale,
          .enter = Loop::serve<&Routine::enter>,
          .backward = Loop::serve<&Routine::backward>,
          .reduce = Loop::serve<&Routine::reduce>,
          .end_pass = Loop::serve<&Routine::end_pass>,
          .replay = Loop::serve<&Routine::replay>,
          .enter_unit = Loop::serve<&Routine::enter_unit>,
          .leave_unit = Loop::serve<&Routine::leave_unit>,
          .go_on = Loop::serve<&Routine::go_on>,
          .note_inexact = Loop::serve<&Routine::note_inexact>};
}

void Routine::start() {
  run_->events.enter(Activity::kOpeningData);
  dsh_progress said{.size = DSH_PROGRESS_SIZE};
  dsh_outcome outcome{.size = DSH_OUTCOME_SIZE};
  table_.call(&dsh_routine::start, &said, &outcome);
  if (!run_->config.model.trains) return;

  LoopState& state = run_->progress.state;
  if (loop_.resumes == 0) {
    state.step = said.step;
    state.epoch = said.epoch;
    state.epoch_step = said.epoch_step;
    state.epoch_started = said.epoch_step > 0;
  }
  run_->progress.published.steps_per_epoch = said.steps_per_epoch;
  run_->progress.published.planned_steps = said.planned_steps;
  run_->progress.publish();
  take_up(outcome);
}

void Routine::announce_start(uint32_t flags) {
  sparing_generators(run_->device.get(),
                     [&] { run_->events.emit({.type = DSH_EVENT_RUN_START, .flags = flags}); });
}

void Routine::take_up(const dsh_outcome& outcome) {
  LoopState& state = run_->progress.state;
  if ((outcome.due & DSH_DUE_VALIDATION) != 0) run_->requests.agree(DSH_REQUEST_VALIDATE);
  state.epoch_end_due |= (outcome.due & DSH_DUE_EPOCH_END) != 0;
  state.is_at_its_limit = (outcome.due & DSH_DUE_FINISH) != 0;
}

// A step counts even if its update was skipped, since the routine's own count does.
Training::StepReport Routine::step(bool /*makes_row*/) {
  run_->exchange.count_a_step();
  dsh_outcome outcome{.size = DSH_OUTCOME_SIZE};
  table_.call(&dsh_routine::train, &outcome);
  gradients().end_step();
  take_up(outcome);
  if (outcome.samples == 0) return {0, false};

  LoopState& state = run_->progress.state;
  ++state.step;
  state.has_unlogged_steps = true;
  state.step_values["lr"] = outcome.rate;
  return {outcome.samples, true};
}

bool Routine::validate(uint32_t row_flags) {
  Session& run = *run_;
  const bool trains = run.config.model.trains;
  run.events.enter(Activity::kEvaluating);
  dsh_event event{.split = trains ? DSH_SPLIT_VAL : run.job.command};
  const auto emit = [&](int32_t type) {
    event.type = type;
    run.events.emit(event);
  };
  table_.call(&dsh_routine::count_batches, &event.batch_count);

  dsh_outcome outcome{.size = DSH_OUTCOME_SIZE};
  Meters meters;
  run.metric_log.collect(meters, [&] {
    if (trains) run.weights.publish();
    emit(DSH_EVENT_EVAL_START);
    pace_.emplace(run.ranks, run.events, run.exchange, event);
    table_.call(&dsh_routine::evaluate, &outcome);
    pace_.reset();
    emit(DSH_EVENT_EVAL_END);
    run.weights.unpublish();
  });
  samples_evaluated_ = outcome.samples;
  if (event.flags != 0) return false;

  const Row row = meters.take_means(run.ranks);
  run.events.enter(Activity::kHandlingEvent);
  take_up(outcome);
  run.progress.publish_row(run.events, event.split, row, row_flags);
  return true;
}

void Routine::end_epoch() {
  dsh_outcome outcome{.size = DSH_OUTCOME_SIZE};
  Meters meters;
  run_->metric_log.collect(meters, [&] { table_.call(&dsh_routine::end_epoch, &outcome); });
  take_up(outcome);
  const Row row = meters.take_means(run_->ranks);
  if (!row.empty())
    run_->progress.publish_row(run_->events, DSH_SPLIT_TRAIN, row, DSH_FLAG_WHOLE_EPOCH);
}

// The optimizers' state is the routine's own, and out of reach.
void Routine::check_state() {
  if (replicas_) replicas_->compare({});
}

RoutineGradients& Routine::gradients() {
  if (!gradients_) throw std::logic_error("there are no gradients before the weights are built");
  return *gradients_;
}

void Routine::enter(const char* span) {
  const std::string_view name = span;
  if (name == "data") return run_->events.enter(Activity::kLoadingBatch);
  run_->events.enter(name == "forward" ? Activity::kForward : Activity::kUpdating);
}

void Routine::backward(int32_t last, int32_t overlaps, dsh_error* (*run)(void*), void* context) {
  gradients().backward(last != 0, overlaps != 0, [&] { run_->ranks.host().check(run(context)); });
}

void Routine::replay(const dsh_replayable* work) {
  if (!replay_) throw std::logic_error("`replay` is for training with --replay on");
  replay_->run(*work);
}

void Routine::enter_unit(int32_t unit) {
  const auto& strategy = run_->weights.strategy();
  if (strategy->enter_unit != nullptr) strategy.call(&dsh_strategy::enter_unit, unit, nullptr, 0);
}

void Routine::leave_unit(int32_t unit, dsh_tensor** tensors, uint64_t count) {
  const auto& strategy = run_->weights.strategy();
  if (strategy->leave_unit == nullptr) return;
  strategy.call(&dsh_strategy::leave_unit, unit, tensors, count);
}

void Routine::go_on(int32_t has_more, int32_t may_stop, int32_t* stops) {
  if (!pace_) throw std::logic_error("`go_on` is for `evaluate`");
  *stops = pace_->must_stop(has_more != 0, may_stop != 0) ? 1 : 0;
}

}  // namespace dshost
