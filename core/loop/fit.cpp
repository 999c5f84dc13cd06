// The command `fit`, from its set-up to its last file.
#include "core/loop/fit_parts.hpp"
#include "core/loop/routine.hpp"
#include "core/model/weight_files.hpp"
#include "core/resume/conditions.hpp"
#include "core/resume/plugin_builds.hpp"
#include "core/resume/plugin_state.hpp"

namespace dshost {
namespace {

int finish(Session& run, bool finished, double samples_per_second,
           const nlohmann::json& conditions) {
  LoopState& state = run.progress.state;
  state.inexact.merge(run.device.sources_of_inexactness(run.ranks));
  const bool exports = finished && !run.job.is_scratch;
  std::vector<store::Piece> own_state;
  if (exports && !run.config.model.is_routine) {
    own_state = collect_model_state(run.ranks, run.events, run.weights, state.step,
                                    run.job.output_name / kModelFile);
  }
  run.weights.publish();
  if (exports) {
    export_weights(run.ranks, run.weights, std::move(own_state), run.job.run_dir / kModelFile,
                   run.job.result_settings);
  }
  const double wall_seconds = state.time.wall_seconds();
  const nlohmann::json time{{"wall_seconds", wall_seconds},
                            {"kept_step_seconds", state.time.kept_step_seconds},
                            {"goodput", state.time.kept_step_seconds / wall_seconds}};
  return run.conclude(finished, {{"weights_hash", hash_weights(run.weights)},
                                 {"time", time},
                                 {"faulty_attempts", state.faulty_attempts},
                                 {"samples_per_second", samples_per_second},
                                 {"skipped_steps", state.skipped_steps},
                                 {"stopped_early", state.stopped_early},
                                 {"exact", state.inexact.empty()},
                                 {"inexact_because_of", state.inexact},
                                 {"conditions", conditions}});
}

void claim(Session& run, const Start& start, StartPlan& plan) {
  start.claim(plan, run.progress.state.time);
  if (plan.checkpoint)
    warn_of_state_left_behind(run.job, run.ranks, run.progress.state, *plan.checkpoint);
  record_plugin_builds(run.job, run.ranks, run.progress.state, run.metric_log);
  if (run.ranks.leads() && !run.job.is_scratch) keep_own_plugins(run.job);
}

}  // namespace

int fit(Session& run) {
  const Config& config = run.config;
  Start start(
      {run.job, config.start, config.loop.limits, run.ranks, run.plugins, run.records, run.writer});
  run.events.enter(Activity::kRestoring);
  start.open_saved_weights(run.saved);

  FitData data(run);
  run.events.enter(Activity::kRestoring);
  StartPlan plan = start.plan(data.conditions, data.files);
  if (plan.already_finished) return kExitFinished;

  FitParts parts(run, data, plan);
  if (plan.checkpoint) start.adapt(plan, run.progress.state);
  parts.training.plan(plan.length_may_differ);
  FitLoop loop = make_loop(run, parts.training, parts.checkpointer, data.files);

  claim(run, start, plan);
  start_plugins(run, parts.checkpointer, plan.checkpoint);
  // Retention spares a checkpoint for as long as it is held.
  const bool resumed = std::exchange(plan.checkpoint, std::nullopt).has_value();
  const bool finished = loop.run(resumed);

  run.events.enter(Activity::kFinishing);
  data.files.check();
  return finish(run, finished, loop.samples_per_second(), plan.conditions);
}

// A run that has finished resumes too: only the routine knows its limits, and its caller may want
// the trained model.
int fit_routine(Session& run) {
  const Config& config = run.config;
  Start start(
      {run.job, config.start, config.loop.limits, run.ranks, run.plugins, run.records, run.writer});
  DataFiles files(run.job, run.ranks, run.requests);
  run.events.enter(Activity::kRestoring);
  StartPlan plan = start.plan(describe_conditions(run.job, run.plugins, run.device.kernels(), {}),
                              files, /*reopens_finished=*/true);
  const bool resumed = plan.checkpoint.has_value();

  Routine routine(run, resumed);
  std::vector<Optimizer> no_optimizers;
  Checkpointer checkpointer = make_checkpointer(run, no_optimizers, files, plan);
  if (resumed) {
    checkpointer.restore(*plan.checkpoint);
    start.adapt(plan, run.progress.state);
    run.progress.publish();
    load_plugin_state(run.ranks, run.events, run.weights, *plan.checkpoint);
  } else {
    run.events.enter(Activity::kRestoring);
    run.saved.open_initial(config.start);
    run.saved.load_into(run.weights, config.start.init_partial);
    run.saved.close();
  }
  routine.start();
  // Code that runs at every start may have set weights to their first values.
  if (resumed) checkpointer.restore_weights(*plan.checkpoint);

  claim(run, start, plan);
  routine.announce_start(resumed ? uint32_t{DSH_FLAG_RESUMED} : 0);
  plan.checkpoint.reset();
  FitLoop loop = make_loop(run, routine, checkpointer, files);
  const bool finished = loop.run(resumed);

  run.events.enter(Activity::kFinishing);
  if (finished) routine.finish();
  return finish(run, finished, loop.samples_per_second(), plan.conditions);
}

}  // namespace dshost
