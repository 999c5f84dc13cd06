// The commands `validate`, `test` and `predict`, from their set-up to their last file.
#include <dshost/pretrained.h>

#include "core/loop/evaluator.hpp"
#include "core/loop/prediction_files.hpp"
#include "core/loop/routine.hpp"
#include "core/loop/session.hpp"
#include "core/model/weight_files.hpp"
#include "core/resume/evaluated_weights.hpp"
#include "core/resume/plugin_builds.hpp"
#include "core/resume/plugin_state.hpp"
#include "core/store/model_state.hpp"

namespace dshost {
namespace {

void open(Session& run, const EvaluatedWeights& source) {
  run.events.enter(Activity::kRestoring);
  const std::filesystem::path& path = source.path;
  if (path.empty()) return run.saved.open_initial(run.config.start);
  run.saved.open(is_directory(path) ? store::weights_and_state(store::Checkpoint(path))
                                    : store::open_weights(path),
                 path);
}

void load(Session& run, const EvaluatedWeights& source) {
  run.events.enter(Activity::kRestoring);
  LoopState& state = run.progress.state;
  state.step = source.step;
  state.epoch = source.epoch;
  state.plugins = compare_with_trained_builds(run.job, run.ranks, source.plugins);
  run.progress.publish();
  run.saved.load_into(run.weights, source.path.empty() && run.config.start.init_partial);
  const Instance& model = run.weights.model().instance();
  if (is_directory(source.path)) {
    load_plugin_state(run.ranks, run.events, run.weights, store::Checkpoint(source.path), &model);
  } else {
    run.saved.send_state(run.events, model, source.step);
  }
  run.saved.close();
}

int conclude(Session& run, bool finished, int64_t samples, double seconds) {
  run.progress.state.samples = samples;
  return run.conclude(finished, {{"weights_hash", hash_weights(run.weights)},
                                 {"samples_per_second", static_cast<double>(samples) / seconds}});
}

double seconds_since(int64_t start_ns) {
  return static_cast<double>(monotonic_ns() - start_ns) / 1e9;
}

int evaluate_routine(Session& run, EvaluatedWeights& source) {
  Routine routine(run, /*resumes=*/is_directory(source.path));
  load(run, source);
  run.ranks.barrier();
  source.checkpoint.reset();
  routine.start();
  routine.announce_start(0);
  const int64_t start_ns = monotonic_ns();
  const bool finished = routine.validate(0);
  run.events.enter(Activity::kFinishing);
  return conclude(run, finished, routine.samples_evaluated(), seconds_since(start_ns));
}

}  // namespace

int evaluate(Session& run) {
  static_assert(int{DSH_VALIDATE} == DSH_SPLIT_VAL && int{DSH_TEST} == DSH_SPLIT_TEST &&
                int{DSH_PREDICT} == DSH_SPLIT_PREDICT);
  const int32_t split = run.job.command;
  const Config& config = run.config;
  const bool in_a_run = run.job.output_dir != run.job.run_dir;
  const auto first_weights =
      find_interface<dsh_pretrained>(run.plugins.of_kind("model"), DSH_PRETRAINED);
  const bool is_pretrained = first_weights && first_weights->ask(&dsh_pretrained::path) != nullptr;
  EvaluatedWeights source;
  if (in_a_run || !is_pretrained || config.start.resume.names_a_checkpoint() ||
      config.start.init_from) {
    source = find_evaluated_weights(run.ranks, run.records, config.start, in_a_run);
  } else {
    run.ranks.warn_once("these results are the pretrained model's, since " +
                        run.job.run_dir.string() + " holds no training run");
  }
  if (config.loop.batch_limits.at(split).is_zero()) {
    throw UsageError(
        "--limit-val-batches 0 leaves nothing to validate; pass --limit-val-batches none");
  }
  if (config.output) check_output_file(*config.output, run.job);
  open(run, source);
  if (run.ranks.leads()) run.records.claim_for_evaluation();
  if (config.model.is_routine) return evaluate_routine(run, source);

  DataFiles files(run.job, run.ranks, run.requests);
  DataSource data({config.data, run.ranks, run.events, files}, run.plugins, config.seed);
  const int64_t samples = data.open(split);
  if (samples == 0) {
    throw UsageError("'" + data.instance().name + "' has no " + split_name(split) + " samples");
  }
  files.go_on_from({});

  run.build_model(!source.path.empty());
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
  const bool keeps_outputs = split == DSH_SPLIT_PREDICT || config.output;
  const bool finished = evaluator.evaluate(0, keeps_outputs ? &predictions : nullptr);
  const double seconds = seconds_since(start_ns);

  run.events.enter(Activity::kFinishing);
  files.check();
  if (finished && run.ranks.leads()) {
    write_predictions(predictions.take_table(), config.output, run.job.output_dir,
                      run.ranks.host());
  }
  return conclude(run, finished, evaluator.samples_seen(), seconds);
}

}  // namespace dshost
