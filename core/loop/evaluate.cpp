// The commands `validate`, `test` and `predict`, from their set-up to their last file.
#include "core/loop/evaluator.hpp"
#include "core/loop/session.hpp"
#include "core/model/weight_files.hpp"
#include "core/resume/evaluated_weights.hpp"
#include "core/resume/plugin_state.hpp"
#include "core/resume/sections.hpp"

namespace dshost {
namespace {

void load(Session& run, const EvaluatedWeights& source) {
  const std::filesystem::path& path = source.path;
  if (path.empty())
    return load_initial_weights(run.ranks, run.events, run.weights, run.config.start);
  run.events.enter(Activity::kRestoring);
  run.ranks.host().info("weights from " + path.string());
  run.progress.state.step = source.step;
  run.progress.state.epoch = source.epoch;
  run.progress.publish();
  if (!is_directory(path)) {
    return load_weights(run.ranks, run.weights, store::open_weights(path), path, /*partial=*/false);
  }
  const store::Checkpoint checkpoint(path);
  load_weights(run.ranks, run.weights, checkpoint.section(kModelSection), path, /*partial=*/false);
  load_plugin_state(run.ranks, run.events, run.weights, checkpoint,
                    &run.weights.model().instance());
}

}  // namespace

int evaluate(Session& run) {
  static_assert(int{DSH_VALIDATE} == DSH_SPLIT_VAL && int{DSH_TEST} == DSH_SPLIT_TEST &&
                int{DSH_PREDICT} == DSH_SPLIT_PREDICT);
  const int32_t split = run.job.command;
  const Config& config = run.config;
  EvaluatedWeights source = find_evaluated_weights(
      run.ranks, run.records, config.start, /*in_a_run=*/run.job.output_dir != run.job.run_dir);
  if (config.loop.batch_limits.at(split).is_zero()) {
    throw UsageError(
        "--limit-val-batches 0 leaves nothing to validate; pass --limit-val-batches none");
  }
  if (run.ranks.leads()) run.records.claim_for_evaluation();

  DataFiles files(run.job, run.ranks, run.requests);
  DataSource data({config.data, run.ranks, run.events, files}, run.plugins, config.seed);
  const int64_t samples = data.open(split);
  if (samples == 0) {
    throw UsageError("'" + data.instance().name + "' has no " + split_name(split) + " samples");
  }
  files.go_on_from({});

  run.weights.build(run.plugins, config.seed);
  load(run, source);
  run.ranks.barrier();
  source.checkpoint.reset();
  ModelRunner model(run.ranks.host(), run.weights, run.progress.published);
  Evaluator evaluator(
      {run.ranks, run.events, run.progress, run.exchange, run.metric_log, run.weights, model},
      config, data, split);
  Predictions predictions(run.ranks, samples == DSH_STREAM);

  run.events.emit({.type = DSH_EVENT_RUN_START});
  const int64_t start_ns = monotonic_ns();
  const bool finished = evaluator.evaluate(0, split == DSH_SPLIT_PREDICT ? &predictions : nullptr);
  const double seconds = static_cast<double>(monotonic_ns() - start_ns) / 1e9;

  run.events.enter(Activity::kFinishing);
  files.check();
  run.progress.state.samples = evaluator.samples_seen();
  const nlohmann::json summary{
      {"weights_hash", hash_weights(run.weights)},
      {"samples_per_second", static_cast<double>(evaluator.samples_seen()) / seconds}};
  if (finished) predictions.write(run.job.output_dir);
  return run.conclude(finished, summary);
}

}  // namespace dshost
