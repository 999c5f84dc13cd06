#include "host/plan/trained_settings.hpp"

#include <dshost/sdk/checkpoint_link.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <dshost/sdk/safetensors.hpp>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/job/resume_from.hpp"
#include "core/store/tensor_writer.hpp"
#include "host/base/error.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

json read_object(const fs::path& path) {
  json object = json::parse(std::ifstream(path), nullptr, /*allow_exceptions=*/false);
  return object.is_object() ? object : json::object();
}

json read_metadata(const fs::path& weights) {
  try {
    const json settings =
        json::parse(safetensors::File(weights).metadata().at(store::kModelSettingsKey));
    return settings.is_object() ? settings : json::object();
  } catch (const std::exception&) {
    return json::object();  // the core reports weights that are missing or damaged
  }
}

// As the core chooses them. Empty for untrained weights.
fs::path find_weights(const Layers& layers, const Registry& registry) {
  const auto text = [&](const char* name) {
    return to_text(layers.value("", registry.core_option(name)));
  };
  const fs::path run = text("run-dir");
  const ResumeFrom resume(text("resume"));
  const std::string initial = text("init-from");
  if (resume.is_never()) return "";
  if (resume.is_path())
    return layers[layers.find("", "resume")->level].path("resume", resume.text());
  if (resume.names_a_checkpoint()) return resume.path_in(run);
  const bool is_the_runs_own = !run.empty() && settings_at(run)["init-from"] == initial;
  return initial.empty() || is_the_runs_own ? run : fs::path(initial);
}

Assignment as_assignment(const std::string& key, const json& value) {
  return {key, value.is_string() ? value.get<std::string>() : value.dump(),
          value.is_null() ? Form::kNull : Form::kText};
}

std::string shown(const Value& value) { return is_set(value) ? to_text(value) : "unset"; }

}  // namespace

json settings_at(fs::path path) {
  path = follow_checkpoint_link(path);
  const fs::path folder = path.filename() == kModelFile ? path.parent_path() : path;
  const json manifest = read_object(folder / kCheckpointManifestFile);
  if (manifest.contains("settings") && manifest["settings"].is_object())
    return manifest["settings"];
  const json config = holds_a_run(folder) ? read_object(folder / kConfigFile) : json::object();
  return config.contains("plugin") ? config
                                   : read_metadata(is_directory(path) ? path / kModelFile : path);
}

void refuse_forgotten_settings(const Selection& selection, const Registry& registry) {
  const Layers& layers = selection.layers();
  const auto core = [&](const char* name) { return layers.value("", registry.core_option(name)); };
  const bool has_begun = is_set(core("run-dir")) && holds_a_run(to_text(core("run-dir")));
  if (!is_set(core("init-from")) || has_begun || core("allow-changes") == Value(true)) return;
  const json trained = settings_at(to_text(core("init-from")));
  const Layer record{.source = Source::kFile, .origin = "the settings of --init-from"};
  std::string forgotten;
  for (const Option& option : selection.model().manifest().options) {
    const std::string key = scoped("model", option.name);
    const auto given = layers.find("model", option.name);
    if (!option.alters_result || option.type == OptionType::kPath || !trained.contains(key) ||
        (given && given->level > Layers::kModelDefaults)) {
      continue;
    }
    const Value before = record.read(option, as_assignment(key, trained[key]));
    const Value now = layers.value("model", option);
    if (before != now) forgotten += "\n  " + key + ": " + shown(before) + " -> " + shown(now);
  }
  if (forgotten.empty()) return;
  throw UsageError(
      "the weights of --init-from were not trained with these defaults:" + forgotten +
      "\nGive each of these options the value that you mean, or pass --allow-changes.");
}

Layers with_trained_settings(const Selection& selection, const Registry& registry) {
  Layers layers = selection.layers();
  const fs::path weights = find_weights(layers, registry);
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
  if (!conflicts.empty() &&
      layers.value("", registry.core_option("allow-changes")) != Value(true)) {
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
  return layers;
}

}  // namespace dshost::host
