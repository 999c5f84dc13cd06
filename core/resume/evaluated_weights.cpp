#include "core/resume/evaluated_weights.hpp"

#include "core/resume/sections.hpp"
#include "core/store/pack.hpp"

namespace dshost {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

std::vector<PluginBuild> builds_in(const json& record) {
  return record.value("plugins", std::vector<PluginBuild>());
}

EvaluatedWeights weights_of(const store::Checkpoint& checkpoint) {
  const store::CheckpointInfo& info = checkpoint.info();
  return {checkpoint.path(), info.step, info.epoch,
          builds_in(info.loop.value("course", json::object())), checkpoint};
}

// The final weights of a run, by its summary, or those of a packed model, by its pack.json.
EvaluatedWeights weights_of(const fs::path& file, const json& record) {
  return {file, record.at("step"), record.at("epoch"), builds_in(record)};
}

// One of the last step has the final weights, unless a resume then dropped what had published them.
bool has_the_result(const store::Checkpoint& checkpoint, const json& summary) {
  const store::CheckpointInfo& info = checkpoint.info();
  return summary.at("step") == info.step &&
         (!checkpoint.section_names().contains(kTrainingSection) ||
          summary.at("conditions").at("result") == info.loop.at("conditions").at("result"));
}

EvaluatedWeights look(const RunRecords& records, const StartConfig& config, bool in_a_run) {
  if (config.resume.names_a_checkpoint())
    return weights_of(records.find_checkpoint(config.resume).value());

  // The run's own --init-from comes along with its config.json, and is not what is asked for.
  const bool wants_initial =
      config.init_from && (!in_a_run || records.recorded_setting("init-from") != *config.init_from);
  if (config.resume.is_never() || wants_initial) {
    const bool is_whole_pack = config.init_from && !config.init_partial &&
                               !config.init_fresh_state && store::is_pack(*config.init_from);
    if (!is_whole_pack) return {};
    return weights_of(fs::path(*config.init_from) / kModelFile,
                      store::read_pack(*config.init_from));
  }

  // A checkpoint is preferred to the final weights' file, since it has each rank's state too.
  const auto checkpoint = records.newest_checkpoint();
  const auto finished = records.finished_summary();
  if (finished && (!checkpoint || !has_the_result(*checkpoint, *finished))) {
    return weights_of(canonical(records.path()) / kModelFile, *finished);
  }
  if (checkpoint) return weights_of(*checkpoint);
  throw UsageError(
      "there are no weights to evaluate in " + records.path().string() +
      "; name a run with --run-dir, a checkpoint with --resume, or weights with --init-from");
}

}  // namespace

EvaluatedWeights find_evaluated_weights(const Ranks& ranks, const RunRecords& records,
                                        const StartConfig& config, bool in_a_run) {
  EvaluatedWeights own = ranks.leads() ? look(records, config, in_a_run) : EvaluatedWeights{};
  const json found = json::parse(
      ranks.gather(json{own.path.string(), own.step, own.epoch, own.plugins}.dump()).front());
  return {found[0].get<std::string>(), found[1], found[2], found[3].get<std::vector<PluginBuild>>(),
          std::move(own.checkpoint)};
}

}  // namespace dshost
