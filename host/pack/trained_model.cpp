#include "host/pack/trained_model.hpp"

#include <dshost/sdk/checkpoint_link.hpp>
#include <dshost/sdk/run_layout.hpp>

#include "core/store/layout.hpp"
#include "core/store/model_state.hpp"
#include "core/store/pack.hpp"
#include "host/base/error.hpp"
#include "host/base/json_file.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

json origin_of(const fs::path& run, const std::string& weights) {
  std::string id;
  std::ifstream(run / kRunIdFile) >> id;
  return {{"run", run.string()}, {"run_id", id}, {"weights", weights}};
}

TrainedModel of_checkpoint(const fs::path& path, const std::string& which) {
  const store::Checkpoint checkpoint(path);
  checkpoint.verify();
  const store::CheckpointInfo& info = checkpoint.info();
  const fs::path run = checkpoint.path().parent_path().parent_path();
  json origin = origin_of(run, checkpoint.path().lexically_relative(run));
  origin["run_id"] = info.run_id;
  return {.weights = store::weights_and_state(checkpoint),
          .which = which,
          .run = run,
          .settings = info.settings,
          .facts = {{"step", info.step},
                    {"epoch", info.epoch},
                    {"metrics", info.metrics.is_object() ? info.metrics : json::object()},
                    {"plugins", info.loop.value("/course/plugins"_json_pointer, json::array())},
                    {"origin", origin}}};
}

TrainedModel of_result(const fs::path& run, const json& summary) {
  return {.weights = store::open_weights(run / kModelFile),
          .which = "the final weights",
          .run = run,
          .settings = read_object(run / kConfigFile),
          .facts = {{"step", summary.at("step")},
                    {"epoch", summary.at("epoch")},
                    {"metrics", summary.at("metrics")},
                    {"plugins", summary.value("plugins", json::array())},
                    {"origin", origin_of(run, kModelFile)}}};
}

TrainedModel of_pack(const fs::path& folder) {
  const json pack = store::read_pack(folder);
  store::verify_pack(folder, pack);
  TrainedModel model{.weights = store::open_weights(folder),
                     .which = "the packed weights",
                     .run = folder,
                     .settings = pack.at("settings")};
  const auto inside = [&](const json& name) { return folder / name.get<std::string>(); };
  model.settings.update(pack.at("data"));
  for (const auto& [key, name] : pack.at("paths").items()) model.settings[key] = inside(name);
  model.settings["model"] = inside(pack.at("model").at("file"));
  if (const json& data = pack.at("data_plugin"); !data.is_null()) {
    model.settings["plugin"].push_back(data.at("file").is_null() ? data.at("name")
                                                                 : json(inside(data.at("file"))));
  }
  for (const char* key : {"step", "epoch", "metrics", "plugins", "origin"}) {
    model.facts[key] = pack.at(key);
  }
  return model;
}

TrainedModel of_run(const fs::path& run, const ResumeFrom& resume) {
  if (resume.names_a_checkpoint()) {
    const fs::path path = resume.path_in(run);
    if (!fs::is_directory(follow_checkpoint_link(path))) {
      throw UsageError("--resume: there is no checkpoint at " + path.string());
    }
    return of_checkpoint(path, "the checkpoint");
  }
  if (const fs::path best = run / kCheckpointsFolder / kBestLink; fs::exists(best)) {
    return of_checkpoint(best, "the best checkpoint");
  }
  json summary = read_object(run / kSummaryFile);
  if (summary["status"] == "finished" && fs::exists(run / kModelFile)) {
    return of_result(run, summary);
  }
  const std::vector<fs::path> checkpoints = store::find_checkpoints(run);
  if (!checkpoints.empty()) return of_checkpoint(checkpoints.back(), "the checkpoint");
  throw UsageError(run.string() +
                   (fs::exists(run) ? " holds no trained weights" : " does not exist") +
                   "; name the directory of a run that has saved a checkpoint or has finished");
}

}  // namespace

TrainedModel find_trained_model(const fs::path& source, const ResumeFrom& from) {
  if (from.is_never()) throw UsageError("--resume takes best, last or a checkpoint's path here");
  if (store::is_pack(source) && from.is_auto()) return of_pack(source);
  return store::read_beside_live_run(source, [&] { return of_run(source, from); });
}

}  // namespace dshost::host
