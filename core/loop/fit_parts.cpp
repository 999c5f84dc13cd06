#include "core/loop/fit_parts.hpp"

#include "core/resume/conditions.hpp"
#include "core/resume/plugin_state.hpp"
#include "core/run/generators.hpp"

namespace dshost {
namespace {

std::map<int32_t, DataDescription> open_splits(DataSource& data, const LoopConfig& config) {
  if (data.open(DSH_SPLIT_TRAIN) == 0) {
    throw std::runtime_error("'" + data.instance().name + "' has no training samples");
  }
  const bool validates =
      !config.batch_limits[DSH_SPLIT_VAL].is_zero() && data.open(DSH_SPLIT_VAL) != 0;
  std::map<int32_t, DataDescription> splits{{DSH_SPLIT_TRAIN, data.describe(DSH_SPLIT_TRAIN)}};
  if (validates) splits[DSH_SPLIT_VAL] = data.describe(DSH_SPLIT_VAL);
  return splits;
}

ModelRunner build_model(Session& run, FitData& data, const StartPlan& plan) {
  data.source.size_steps_for(step_ranks(plan.conditions));
  run.build_model(plan.checkpoint.has_value());
  return {run.ranks.host(), run.weights, run.progress.published};
}

std::optional<Recheck> make_recheck(Session& run, StepRunner& steps) {
  const StepConfig& config = run.config.step;
  if (!config.rechecks && !config.skips_spikes) return std::nullopt;
  return Recheck({config, run.ranks, run.weights, steps.optimizers(), run.progress.state,
                  run.training_meters});
}

std::optional<Evaluator> make_validation(Session& run, FitData& data, ModelRunner& model) {
  if (!data.splits.contains(DSH_SPLIT_VAL)) return std::nullopt;
  return std::make_optional<Evaluator>(
      Evaluator::Uses{run.ranks, run.events, run.progress, run.exchange, run.metric_log,
                      run.weights, model},
      run.config, data.source, DSH_SPLIT_VAL);
}

}  // namespace

FitData::FitData(Session& run)
    : files(run.job, run.ranks, run.requests),
      source({run.config.data, run.ranks, run.events, files}, run.plugins, run.config.seed),
      splits(open_splits(source, run.config.loop)),
      conditions(describe_conditions(run.job, run.plugins, run.device.kernels(), splits)) {}

FitParts::FitParts(Session& run, FitData& data, const StartPlan& plan)
    : model(build_model(run, data, plan)),
      steps({run.config.step, run.ranks, run.device, run.events, run.progress, run.requests,
             run.exchange, run.weights, model},
            run.plugins, run.training_meters),
      recheck(make_recheck(run, steps)),
      checkpointer(make_checkpointer(run, steps.optimizers(), data.files, plan)),
      loader(data.source, DSH_SPLIT_TRAIN, run.weights.needs_fillers()),
      validation(make_validation(run, data, model)),
      training({run.config.loop, run.ranks.host(), run.events, run.progress, loader, steps,
                validation ? &*validation : nullptr, recheck ? &*recheck : nullptr}) {
  if (recheck) steps.inspect_with(*recheck);
  if (plan.checkpoint) {
    checkpointer.restore(*plan.checkpoint);
  } else {
    run.saved.load_into(run.weights, run.config.start.init_partial);
  }
}

Checkpointer make_checkpointer(Session& run, std::vector<Optimizer>& optimizers, DataFiles& files,
                               const StartPlan& plan) {
  return {{run.ranks, run.device, run.events, run.progress.state, run.requests, run.training_meters,
           run.weights, optimizers, files, run.writer},
          plan.conditions};
}

FitLoop make_loop(Session& run, Training& training, Checkpointer& checkpointer, DataFiles& files) {
  return {{run.config.loop, run.ranks.host(), run.events, run.progress, run.requests, run.exchange,
           training, checkpointer, run.writer, files},
          run.weights.traits().flops_per_weight};
}

// Plugins may draw random numbers as they start, which must not move a resumed run's generators.
void start_plugins(Session& run, const Checkpointer& checkpointer,
                   const std::optional<store::Checkpoint>& checkpoint) {
  const auto seed = [&] {
    seed_generators(run.device.get(), derive_seed(run.config.seed, SeedUse::kTraining,
                                                  run.ranks.rank(), run.progress.state.step));
  };
  seed();
  if (!checkpoint) run.saved.send_state(run.events, run.weights.model().instance(), 0);
  run.saved.close();
  if (!checkpoint) return run.events.emit({.type = DSH_EVENT_RUN_START});
  load_plugin_state(run.ranks, run.events, run.weights, *checkpoint);
  run.events.emit({.type = DSH_EVENT_RUN_START, .flags = DSH_FLAG_RESUMED});
  seed();
  checkpointer.restore_generators(*checkpoint);
}

}  // namespace dshost
