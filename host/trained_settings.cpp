#include "host/trained_settings.hpp"

#include <dshost/sdk/checkpoint_link.hpp>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/store/layout.hpp"
#include "core/store/run_files.hpp"
#include "host/error.hpp"
#include "host/run_directory.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

json read_object(const fs::path& path) {
  json object = json::parse(std::ifstream(path), nullptr, /*allow_exceptions=*/false);
  return object.is_object() ? object : json::object();
}

// Empty if there is no sound record. The core reports weights that are missing or damaged.
json settings_at(fs::path path) {
  path = follow_checkpoint_link(path);
  if (path.filename() == kModelFile) path = path.parent_path();
  const json manifest = read_object(path / store::kManifestName);
  if (manifest.contains("settings") && manifest["settings"].is_object())
    return manifest["settings"];
  return holds_a_run(path) ? read_object(path / kConfigFile) : json::object();
}

// As the core chooses them. Empty for untrained weights.
fs::path find_weights(const Layers& layers, const Manifest& core) {
  const auto text = [&](const char* name) {
    return to_text(layers.value("", *core.find_option(name)));
  };
  const fs::path run = text("run-dir");
  const std::string resume = text("resume");
  const std::string initial = text("init-from");
  if (resume == "best" || resume == "last") return run / kCheckpointsFolder / resume;
  if (resume != "auto" && resume != "never") {
    return layers[layers.find("", "resume")->level].path("resume", resume);
  }
  if (resume == "never") return "";
  const bool is_the_runs_own = !run.empty() && settings_at(run)["init-from"] == initial;
  return initial.empty() || is_the_runs_own ? run : fs::path(initial);
}

Assignment as_assignment(const std::string& key, const json& value) {
  return {key, value.is_string() ? value.get<std::string>() : value.dump(),
          value.is_null() ? Form::kNull : Form::kText};
}

std::string shown(const Value& value) { return is_set(value) ? to_text(value) : "unset"; }

}  // namespace

void adopt_trained_settings(Layers& layers, const Selection& selection, const Registry& registry) {
  const Manifest& core = registry.core()->manifest;
  const fs::path weights = find_weights(layers, core);
  const json trained = weights.empty() ? json::object() : settings_at(weights);

  Layer record{.source = Source::kFile, .origin = "the settings of " + weights.string()};
  std::vector<Assignment> paths;
  bool reads_other_files = false;
  std::string conflicts;
  for (const Option& option : selection.model().manifest().options) {
    const std::string key = scoped("model", option.name);
    if (!option.alters_result || !trained.contains(key)) continue;
    const Assignment saved = as_assignment(key, trained[key]);
    const bool is_path = option.type == OptionType::kPath;
    (is_path ? paths : record.assignments).push_back(saved);

    const auto given = layers.find("model", option.name);
    if (!given || given->level <= Layers::kModelDefaults) continue;
    const Value before = record.read(option, saved);
    const Value now = layers.value("model", option);
    if (now == before) continue;
    reads_other_files |= is_path;
    if (!is_path) conflicts += "\n  " + key + ": " + shown(before) + " -> " + shown(now);
  }
  if (!conflicts.empty() && layers.value("", *core.find_option("allow-changes")) != Value(true)) {
    throw UsageError("the weights in " + weights.string() +
                     " were trained with other settings:" + conflicts +
                     "\nLeave these out, or pass --allow-changes to evaluate with them.");
  }

  // The run's own validation file must not take the place of the data that is asked for.
  if (!reads_other_files) std::ranges::copy(paths, std::back_inserter(record.assignments));
  Layer& defaults = layers[Layers::kModelDefaults];
  for (const Assignment& saved : record.assignments) {
    defaults.assignments.push_back(saved);
    defaults.places[canonical(saved.key)] = record.origin;
  }
}

}  // namespace dshost::host
