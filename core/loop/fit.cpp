#include "core/job.hpp"
#include "core/loop/commands.hpp"
#include "core/loop/conclusion.hpp"
#include "core/loop/continuity.hpp"
#include "core/loop/fit_loop.hpp"
#include "core/loop/media.hpp"
#include "core/loop/plugin_state.hpp"
#include "core/loop/replicas.hpp"
#include "core/loop/start.hpp"
#include "core/loop/weight_files.hpp"
#include "core/store/run_files.hpp"

namespace dshost {

using nlohmann::json;

int fit(Context& context, Network& network, CheckpointWriter& writer) {
  context.plugins.media().connect(context);
  // An earlier run here stays as it is until this one is sure to start.
  const RunDirectory directory(context);
  Restored restored = restore_from_replicas(context, directory);
  if (context.leads()) writer.store().recover();
  const bool claims_early =
      context.leads() && directory.is_unused() && !directory.resumes_by_name();
  if (claims_early) writer.set_run_id(directory.claim_for_training(nullptr));

  DataSource data(context);
  const int64_t samples = data.open(DSH_SPLIT_TRAIN);
  if (samples == 0)
    throw std::runtime_error("'" + data.instance().name + "' has no training samples");
  const bool validates = !Evaluator::batch_limit(context.settings, DSH_SPLIT_VAL).is_zero() &&
                         data.open(DSH_SPLIT_VAL) != 0;

  std::map<int32_t, DataDescription> splits{{DSH_SPLIT_TRAIN, data.describe(DSH_SPLIT_TRAIN)}};
  if (validates) splits[DSH_SPLIT_VAL] = data.describe(DSH_SPLIT_VAL);

  context.events.enter(Activity::kRestoring);
  json conditions = describe_conditions(context, splits);
  auto [already_finished, checkpoint] = agree_on_start(context, directory, restored, conditions);
  restored.checkpoint.reset();
  if (already_finished) return kExitFinished;
  if (checkpoint) {
    const json& record = checkpoint->info().loop;
    carry_over(record.at("conditions"), conditions);
    refuse_changes(context, data.files().go_on_from(record.value("data", json())),
                   checkpoint->path());
  } else {
    data.files().go_on_from({});
  }
  data.size_steps_for(step_ranks(conditions));

  network.build();
  Trainer trainer(context, network);
  Checkpointer checkpointer(context, network, trainer.optimizers(), writer, data.files(),
                            conditions);
  Loader loader(context, data, DSH_SPLIT_TRAIN, network.needs_fillers());
  std::optional<Evaluator> validation;
  if (validates) validation.emplace(context, network, data, DSH_SPLIT_VAL);

  if (checkpoint) {
    checkpointer.restore(*checkpoint);
    adapt_restored_state(context, checkpoint->info().loop.at("conditions"), conditions);
  } else {
    load_initial_weights(context, network);
  }
  FitLoop loop({context, network, trainer, loader, validation ? &*validation : nullptr,
                checkpointer, writer, data.files(),
                checkpoint && length_may_differ(context, *checkpoint, conditions)});
  context.ranks().barrier();  // claiming may move what other ranks are reading
  if (context.leads() && !claims_early) {
    writer.set_run_id(directory.claim_for_training(checkpoint ? &*checkpoint : nullptr));
  }
  context.ranks().barrier();

  seed_for_training(context);
  if (checkpoint) {
    context.host.info("resuming from " + checkpoint->path().string());
    checkpoint.emplace(writer.store().path_of(context.state.step));
    load_plugin_state(context, network, *checkpoint);
  }
  context.events.emit(
      {.type = DSH_EVENT_RUN_START, .flags = checkpoint ? uint32_t{DSH_FLAG_RESUMED} : 0});
  if (checkpoint) checkpointer.restore_generators(*checkpoint);

  const bool resumed = checkpoint.has_value();
  checkpoint.reset();  // or retention would leave it to its reader

  const bool finished = loop.run(resumed) == Outcome::kFinished;

  context.events.enter(Activity::kFinishing);
  data.files().check();
  context.note_inexactness();
  network.publish();
  if (finished) export_weights(context, network, context.job.run_dir / kModelFile);
  return conclude(context, directory, finished,
                  {{"weights_hash", hash_weights(network)},
                   {"samples_per_second", loop.samples_per_second()},
                   {"skipped_steps", context.state.skipped_steps},
                   {"stopped_early", context.state.stopped_early},
                   {"exact", context.state.inexact.empty()},
                   {"inexact_because_of", context.state.inexact},
                   {"conditions", conditions}});
}

}  // namespace dshost
