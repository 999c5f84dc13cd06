#include "core/job.hpp"
#include "core/loop/commands.hpp"
#include "core/loop/conclusion.hpp"
#include "core/loop/evaluator.hpp"
#include "core/loop/media.hpp"
#include "core/loop/plugin_state.hpp"
#include "core/loop/run_directory.hpp"
#include "core/loop/sections.hpp"
#include "core/loop/weight_files.hpp"
#include "core/store/run_files.hpp"

namespace dshost {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

struct Weights {
  json place;  // the path, step and epoch
  // Held until all ranks have read it, so that a live run does not delete it meanwhile.
  std::optional<store::Checkpoint> checkpoint;
};

Weights describe(const store::Checkpoint& checkpoint) {
  const store::CheckpointInfo& info = checkpoint.info();
  return {{{"path", checkpoint.path()}, {"step", info.step}, {"epoch", info.epoch}}, checkpoint};
}

// One of the last step has the final weights, unless a resume then dropped what had published them.
bool has_the_result(const store::Checkpoint& checkpoint, const json& summary) {
  const store::CheckpointInfo& info = checkpoint.info();
  return summary.at("step") == info.step &&
         (!checkpoint.section_names().contains(kTrainingSection) ||
          summary.at("conditions").at("result") == info.loop.at("conditions").at("result"));
}

// Where the weights to evaluate are, and what is known of them. The path is empty for those of
// --init-from, and with --resume never for untrained ones.
Weights find_weights(const Context& context, const RunDirectory& directory) {
  if (directory.resumes_by_name()) return describe(directory.find_checkpoint().value());

  // The run's own --init-from comes along with its config.json, and is not what is asked for.
  const fs::path& run_dir = context.job.run_dir;
  const json& initial = context.job.settings.at("init-from");
  const bool in_a_run = context.job.output_dir != run_dir;
  if (context.settings.get<std::string>("resume") == "never" ||
      (!initial.is_null() && (!in_a_run || initial != directory.recorded_setting("init-from")))) {
    return {.place = {{"path", ""}}};
  }

  // A checkpoint is preferred to the final weights' file, since it has the model's own state too.
  const auto checkpoint = directory.newest_checkpoint();
  const auto finished = directory.finished_summary();
  if (finished && (!checkpoint || !has_the_result(*checkpoint, *finished))) {
    return {.place = {{"path", fs::canonical(run_dir) / kModelFile},
                      {"step", finished->at("step")},
                      {"epoch", finished->at("epoch")}}};
  }
  if (checkpoint) return describe(*checkpoint);
  throw UsageError(
      "there are no weights to evaluate in " + run_dir.string() +
      "; name a run with --run-dir, a checkpoint with --resume, or weights with --init-from");
}

void load(Context& context, const Network& network, const json& found) {
  const fs::path path = found.at("path");
  if (path.empty()) {
    load_initial_weights(context, network);
    return;
  }
  context.events.enter(Activity::kRestoring);
  context.host.info("weights from " + path.string());
  context.state.step = found.at("step");
  context.state.epoch = found.at("epoch");
  context.publish_progress();

  if (!fs::is_directory(path)) {
    load_weights(context, network, store::open_weights(path), path, /*partial=*/false);
    return;
  }
  const store::Checkpoint checkpoint(path);
  load_weights(context, network, checkpoint.section(kModelSection), path, /*partial=*/false);
  load_plugin_state(context, network, checkpoint, &network.model().instance());
}

}  // namespace

int evaluate(Context& context, Network& network) {
  static_assert(int{DSH_VALIDATE} == DSH_SPLIT_VAL && int{DSH_TEST} == DSH_SPLIT_TEST &&
                int{DSH_PREDICT} == DSH_SPLIT_PREDICT);
  const int32_t split = context.run().command;
  context.plugins.media().connect(context);
  const RunDirectory directory(context);
  Weights weights = context.leads() ? find_weights(context, directory) : Weights{};
  weights.place = json::parse(context.ranks().gather(weights.place.dump()).front());
  if (Evaluator::batch_limit(context.settings, split).is_zero()) {
    throw UsageError(
        "--limit-val-batches 0 leaves nothing to validate; pass --limit-val-batches none");
  }
  if (context.leads()) directory.claim_for_evaluation();

  DataSource data(context);
  const int64_t samples = data.open(split);
  if (samples == 0) {
    throw UsageError("'" + data.instance().name + "' has no " + split_name(split) + " samples");
  }
  data.files().go_on_from({});
  network.build();
  load(context, network, weights.place);
  context.ranks().barrier();
  weights.checkpoint.reset();
  Evaluator evaluator(context, network, data, split);
  Predictions predictions(context, samples == DSH_STREAM);

  context.events.emit({.type = DSH_EVENT_RUN_START});
  const int64_t start_ns = monotonic_ns();
  const bool finished = evaluator.evaluate(0, split == DSH_SPLIT_PREDICT ? &predictions : nullptr);
  const double seconds = static_cast<double>(monotonic_ns() - start_ns) / 1e9;

  context.events.enter(Activity::kFinishing);
  data.files().check();
  context.state.samples = evaluator.samples_seen();
  const json summary{{"weights_hash", hash_weights(network)},
                     {"samples_per_second", static_cast<double>(context.state.samples) / seconds}};
  if (finished) predictions.write(context.job.output_dir);
  return conclude(context, directory, finished, summary);
}

}  // namespace dshost
