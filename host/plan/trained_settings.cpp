#include "host/plan/trained_settings.hpp"

#include <dshost/sdk/checkpoint_link.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <dshost/sdk/safetensors.hpp>
#include <nlohmann/json.hpp>

#include "core/job/resume_from.hpp"
#include "core/store/tensor_writer.hpp"
#include "host/base/error.hpp"
#include "host/base/json_file.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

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
  if (resume.is_never()) return text("init-from");
  if (resume.is_path())
    return layers[layers.find("", "resume")->level].path("resume", resume.text());
  if (resume.names_a_checkpoint()) return resume.path_in(run);
  const bool is_the_runs_own = !run.empty() && settings_at(run)["init-from"] == initial;
  return initial.empty() || is_the_runs_own ? run : fs::path(initial);
}

std::string shown(const Value& value) { return is_set(value) ? to_text(value) : "unset"; }

// An option of the model that alters the result, with the value that the weights were trained with.
struct Recorded {
  Option option;
  Assignment saved;
  bool is_path;
  bool is_given;  // by the user, this time
};

std::vector<Recorded> find_recorded(const Selection& selection, const json& trained) {
  std::vector<Recorded> found;
  const Manifest& model = selection.model().manifest();
  std::vector<Option> options = model.options;
  for (const auto& [key, value] : trained.items()) {
    if (auto argument = model.argument_for(key)) options.push_back(std::move(*argument));
  }
  for (const Option& option : options) {
    const std::string key = scoped("model", option.name);
    if (!option.alters_result || !trained.contains(key)) continue;
    const auto given = selection.layers().find("model", option.name);
    found.push_back({.option = option,
                     .saved = assignment_of(key, trained[key]),
                     .is_path = option.type == OptionType::kPath,
                     .is_given = given && given->level > Layers::kModelDefaults});
  }
  return found;
}

// A line, or nothing if the value is the same. `record` names the source in errors.
std::string describe_change(const Recorded& each, const Layer& record, const Layers& layers) {
  const Value before = record.read(each.option, each.saved);
  const Value now = layers.value("model", each.option);
  return before == now ? "" : "\n  " + each.saved.key + ": " + shown(before) + " -> " + shown(now);
}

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
  for (const Recorded& each : find_recorded(selection, trained)) {
    if (!each.is_path && !each.is_given) forgotten += describe_change(each, record, layers);
  }
  if (forgotten.empty()) return;
  throw UsageError(
      "the weights of --init-from were trained with other values than these defaults:" + forgotten +
      "\nGive each of these options the value that you mean, or pass --allow-changes.");
}

Layer trained_settings(const Selection& selection, const Registry& registry) {
  const Layers& layers = selection.layers();
  const fs::path weights = find_weights(layers, registry);
  const json trained = weights.empty() ? json::object() : settings_at(weights);

  Layer record{.source = Source::kFile, .origin = "the settings of " + weights.string()};
  std::vector<Assignment> paths;
  bool reads_other_files = false;
  std::string conflicts;
  for (const Recorded& each : find_recorded(selection, trained)) {
    (each.is_path && !each.option.required ? paths : record.assignments).push_back(each.saved);
    const std::string change = each.is_given ? describe_change(each, record, layers) : "";
    if (each.is_path) {
      reads_other_files |= !change.empty();
    } else {
      conflicts += change;
    }
  }
  if (!conflicts.empty() &&
      layers.value("", registry.core_option("allow-changes")) != Value(true)) {
    throw UsageError("the weights in " + weights.string() +
                     " were trained with other settings:" + conflicts +
                     "\nLeave these out, or pass --allow-changes to evaluate with them.");
  }

  // The run's own validation file must not take the place of the data that is asked for.
  if (!reads_other_files) std::ranges::copy(paths, std::back_inserter(record.assignments));
  Layer defaults{.source = Source::kModel};
  for (const Assignment& saved : record.assignments) {
    defaults.assignments.push_back(saved);
    defaults.places[canonical(saved.key)] = record.origin;
  }
  return defaults;
}

}  // namespace dshost::host
