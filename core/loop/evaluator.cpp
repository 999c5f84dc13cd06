#include "core/loop/evaluator.hpp"

#include <c10/core/GradMode.h>

#include "core/loop/generators.hpp"

namespace dshost {
namespace {

// Evaluation has no gradients for a request to travel with, so ranks meet for that alone.
constexpr int64_t kBatchesBetweenMeetings = 8;

}  // namespace

Evaluator::Evaluator(Context& context, Network& network, DataSource& data, int32_t split)
    : context_(&context),
      network_(&network),
      model_(context, network),
      loader_(context, data, split, network.needs_fillers()),
      limit_(loader_.steps_left(0, 0)) {
  limit_ = tighter(batch_limit(context.settings, split).of(limit_), limit_);
}

bool Evaluator::evaluate(uint32_t row_flags, Predictions* predictions) {
  const std::optional<Row> row = run(limit_, 0, predictions);
  if (row) context_->record(loader_.split(), *row, row_flags);
  return row.has_value();
}

void Evaluator::check_sanity(int64_t batches) {
  if (batches > 0) run(tighter(limit_, batches), DSH_FLAG_SANITY, nullptr);
}

std::optional<Row> Evaluator::run(std::optional<int64_t> limit, uint32_t flags,
                                  Predictions* predictions) {
  context_->events.enter(Activity::kEvaluating);
  const c10::NoGradGuard no_gradients;
  const std::vector<at::Tensor> generators = generator_states(context_->device());
  const dsh_run& run = context_->run();
  seed_generators(context_->device(), derive_seed(run.seed, SeedUse::kEvaluation, run.rank));
  Meters meters;
  context_->open_meters = &meters;

  dsh_event event{.flags = flags, .split = loader_.split(), .batch_count = limit.value_or(0)};
  const auto emit = [&](int32_t type) {
    event.type = type;
    context_->events.emit(event);
  };
  // Other commands have loaded weights that were published already.
  if (run.command == DSH_FIT) network_->publish();
  emit(DSH_EVENT_EVAL_START);
  samples_seen_ = 0;
  for (StepBatches step; !step.ends_epoch && event.batch != limit;) {
    const bool may_stop = run.world_size == 1 || event.batch % kBatchesBetweenMeetings == 0;
    if (may_stop && context_->agree_on_suspending()) {
      event.flags |= DSH_FLAG_INTERRUPTED;
      break;
    }
    step = loader_.load(0, step.next_cursor);
    run_batch(step.batches.front(), meters, predictions);
    samples_seen_ += step.samples;
    ++event.batch;
    emit(DSH_EVENT_EVAL_BATCH);
  }
  emit(DSH_EVENT_EVAL_END);
  network_->unpublish();

  context_->open_meters = &context_->training_meters;
  set_generator_states(context_->device(), generators);
  std::optional<Row> row;
  if (event.flags == 0) row = context_->reduce(meters);
  context_->events.enter(Activity::kHandlingEvent);
  return row;
}

void Evaluator::run_batch(const Batch& batch, Meters& meters, Predictions* predictions) {
  Outputs outputs;
  if (!batch.filler) {
    const BatchResult result =
        model_.run(batch, {.split = loader_.split(),
                           .meters = &meters,
                           .outputs = predictions != nullptr ? &outputs : nullptr});
    meters.add(split_name(loader_.split()) + "/" + network_->objectives().losses.front(),
               result.loss, result.weight);
  } else if (network_->needs_fillers()) {
    model_.run(batch, {.split = loader_.split()});
  }
  if (predictions != nullptr) predictions->add(batch, outputs);
}

}  // namespace dshost
