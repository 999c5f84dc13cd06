#include "core/loop/evaluator.hpp"

#include <c10/core/GradMode.h>

#include "core/exact/ordered_meters.hpp"
#include "core/run/generators.hpp"

namespace dshost {
namespace {

// Evaluation has no gradients for a request to travel with, so ranks meet for that alone.
constexpr int64_t kBatchesBetweenMeetings = 8;

}  // namespace

Evaluator::Evaluator(const Uses& uses, const Config& config, DataSource& data, int32_t split)
    : uses_(uses),
      config_(&config),
      batches_in_a_round_(config.model.is_invariant ? uses.ranks.size() : 1),
      split_(split) {
  for (const NamedKeys& set : data.sources(split)) {
    if (set.keys.size() > 0) add_part(data, &set);
  }
  if (parts_.empty()) add_part(data, nullptr);
}

void Evaluator::add_part(DataSource& data, const NamedKeys* only) {
  Part& part = parts_.emplace_back(data, split_, uses_.weights.needs_fillers(), only);
  std::optional<int64_t> batches = part.loader.steps_left(0, 0);
  if (batches && config_->model.is_invariant) {
    const int64_t samples = only != nullptr ? only->keys.size() : data.samples(split_);
    batches = (samples + config_->data.batch_size - 1) / config_->data.batch_size;
  }
  part.limit = tighter(config_->loop.batch_limits.at(split_).of(batches), batches);
}

std::optional<int64_t> Evaluator::rounds_for(std::optional<int64_t> batches) const {
  if (!batches) return std::nullopt;
  return (*batches + batches_in_a_round_ - 1) / batches_in_a_round_;
}

bool Evaluator::evaluate(uint32_t row_flags, Predictions* predictions) {
  const std::optional<Row> row = run(std::nullopt, 0, predictions);
  if (row) uses_.progress.publish_row(uses_.events, split_, *row, row_flags);
  return row.has_value();
}

void Evaluator::check_sanity(int64_t batches) {
  if (batches > 0) run(batches, DSH_FLAG_SANITY, nullptr);
}

std::optional<Row> Evaluator::run(std::optional<int64_t> most, uint32_t flags,
                                  Predictions* predictions) {
  uses_.events.enter(Activity::kEvaluating);
  const c10::NoGradGuard no_gradients;
  const c10::Device device = uses_.ranks.device();
  const std::vector<at::Tensor> generators = generator_states(device);
  seed_generators(device, derive_seed(config_->seed, SeedUse::kEvaluation, uses_.ranks.rank()));
  Meters meters;
  dsh_event event{.flags = flags, .split = split_};
  for (Part& part : parts_) {
    event.batch_count += rounds_for(tighter(part.limit, most)).value_or(0);
    part.meters.clear();
  }
  uses_.metric_log.collect(meters, [&] { run_parts(event, most, meters, predictions); });
  set_generator_states(device, generators);

  std::optional<Row> row;
  if (event.flags == 0) row = take_row(meters);
  uses_.events.enter(Activity::kHandlingEvent);
  return row;
}

// "val/loss" is over the samples of all sets, and "val/NAME/loss" over those of one.
Row Evaluator::take_row(Meters& meters) {
  const size_t prefix = split_name(split_).size() + 1;
  Row of_sets;
  for (Part& part : parts_) {
    if (part.loader.source() == nullptr) continue;
    meters.add(part.meters);
    for (const auto& [name, mean] : part.meters.take_means(uses_.ranks)) {
      of_sets[std::string(name).insert(prefix, std::string(part.loader.source()) + "/")] = mean;
    }
  }
  Row row = meters.take_means(uses_.ranks);
  row.merge(of_sets);
  return row;
}

void Evaluator::run_parts(dsh_event& event, std::optional<int64_t> most, Meters& meters,
                          Predictions* predictions) {
  // Other commands have loaded weights that were published already.
  if (uses_.weights.config().trains) uses_.weights.publish();
  event.type = DSH_EVENT_EVAL_START;
  uses_.events.emit(event);
  samples_seen_ = 0;
  for (int64_t i = 0; i < std::ssize(parts_) && (event.flags & DSH_FLAG_INTERRUPTED) == 0; ++i) {
    event.source = parts_[i].loader.source();
    run_part(i, event, most, event.source != nullptr ? parts_[i].meters : meters, predictions);
  }
  event.type = DSH_EVENT_EVAL_END;
  event.source = nullptr;
  uses_.events.emit(event);
  uses_.weights.unpublish();
}

void Evaluator::run_part(int64_t index, dsh_event& event, std::optional<int64_t> most,
                         Meters& meters, Predictions* predictions) {
  const std::optional<int64_t> limit = tighter(parts_[index].limit, most);
  OrderedMeters by_batch;
  StepBatches step;
  for (int64_t round = 0; !step.ends_epoch && round != rounds_for(limit); ++round) {
    const bool may_stop = uses_.ranks.size() == 1 || event.batch % kBatchesBetweenMeetings == 0;
    if (may_stop && uses_.exchange.agree_on_suspending()) {
      event.flags |= DSH_FLAG_INTERRUPTED;
      break;
    }
    step = parts_[index].loader.load(0, step.next_cursor);
    Batch& batch = step.batches.front();
    Meters* destination = &meters;
    if (config_->model.is_invariant) {
      const int64_t first = round * batches_in_a_round_;
      const int64_t wanted = std::min(batches_in_a_round_, limit.value_or(INT64_MAX) - first);
      batch.filler |= uses_.ranks.rank() >= wanted;
      step.samples = std::min(step.samples, wanted * config_->data.batch_size);
      seed_generators(uses_.ranks.device(),
                      derive_seed(config_->seed, SeedUse::kInvariantEvaluation,
                                  first + uses_.ranks.rank(), index));
      if (!batch.filler) destination = &by_batch.next();
    }
    run_batch(batch, *destination, predictions);
    samples_seen_ += step.samples;
    ++event.batch;
    event.type = DSH_EVENT_EVAL_BATCH;
    uses_.events.emit(event);
  }
  if (config_->model.is_invariant) by_batch.add_to(meters, uses_.ranks);
}

void Evaluator::run_batch(const Batch& batch, Meters& meters, Predictions* predictions) {
  Outputs outputs;
  if (!batch.filler) {
    const BatchResult result =
        uses_.model.run(batch, {.split = split_,
                                .meters = &meters,
                                .outputs = predictions != nullptr ? &outputs : nullptr});
    meters.add(split_name(split_) + "/" + uses_.weights.config().losses.front(), result.loss,
               result.weight);
  } else if (uses_.weights.needs_fillers()) {
    uses_.model.run(batch, {.split = split_});
  }
  if (predictions != nullptr) predictions->add(batch, outputs);
}

}  // namespace dshost
