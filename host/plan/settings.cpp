#include "host/plan/settings.hpp"

#include <map>

#include "core/job/resume_from.hpp"
#include "host/base/error.hpp"
#include "host/config/command_line.hpp"
#include "host/plan/monitors.hpp"

namespace dshost::host {
namespace {

// An alias speaks in the layer that names it, where an explicit setting wins.
void add_implied(Layers& layers, const Choice& choice) {
  for (Assignment implied : choice.implied) {
    const auto given = layers.find(choice.scope, implied.key);
    if (given && given->level >= choice.implied_level) continue;
    implied.key = scoped(choice.scope, implied.key);
    layers[choice.implied_level].assignments.push_back(std::move(implied));
  }
}

bool is_given_by_user(const Layers& layers, const std::string& key) {
  const auto found = layers.find("", key);
  return found && found->level > Layers::kModelDefaults && !found->assignment->is_none();
}

// Someone who asks for 10000 steps does not expect the model's 5 epochs to end the run first.
void drop_rival_limit(Layers& layers, const std::string& limit, const std::string& rival) {
  if (!is_given_by_user(layers, limit)) return;
  std::erase_if(layers[Layers::kModelDefaults].assignments,
                [&](const Assignment& each) { return canonical(each.key) == rival; });
}

// A model may hold defaults for whichever optimizer or callback the user happens to choose.
bool is_optional_default(const std::string& key) {
  return key.find('.') != std::string::npos && !key.starts_with("model.") &&
         !key.starts_with("data.");
}

// `ckpt:` with every line under it commented out.
bool is_empty_section(const Assignment& given, const Names& accepted) {
  const std::string prefix = canonical(given.key) + ".";
  return given.form == Form::kNull &&
         std::ranges::any_of(accepted, [&](const auto& key) { return key.starts_with(prefix); });
}

// How to bring in a plugin that has this option, or nothing if none has.
std::string advise_loading(const std::string& key, const Selection& selection,
                           const Registry& registry) {
  const Names loaded = selection.loaded();
  Names fixes;
  for (const PluginRef& file : registry.files()) {
    const Manifest& manifest = file->manifest;
    const std::string prefix = canonical(manifest.scope()) + ".";
    if (manifest.kind == Kind::kModel || contains(loaded, manifest.name) ||
        !(canonical(key) + ".").starts_with(prefix)) {
      continue;
    }
    if (!file->problem.empty()) return ", and " + file->problem;
    if (manifest.scope() == manifest.name ||
        manifest.find_option(key.substr(key.rfind('.') + 1)) != nullptr) {
      fixes.push_back("--plugin " + manifest.name);
    }
  }
  return fixes.empty() ? "" : " to the plugins of this run; add " + either(fixes);
}

bool names_a_path(const std::string& resume) {
  return !resume.empty() && ResumeFrom(resume).is_path();
}

// What stands for an option of Lightning's whose name is nothing like dshost's.
std::string advise_translating(const std::string& key) {
  static const std::map<std::string, std::string> kCounterparts{
      {"gpus", "--devices N"},
      {"strategy", "--plugin NAME, as in --plugin ddp"},
      {"learning-rate", "--optim.lr"},
      {"accumulate-grad-batches", "--accumulate"},
      {"gradient-clip-val", "--clip-norm"},
      {"val-check-interval", "--val-every"},
      {"default-root-dir", "--run-dir"},
      {"ckpt-path", "--resume PATH"}};
  const auto found = kCounterparts.find(canonical(key));
  return found == kCounterparts.end() ? "" : "; use " + found->second;
}

std::string help_topic(const std::string& key, const Selection& selection) {
  for (const Choice& choice : selection.all()) {
    if (canonical(key).starts_with(canonical(choice.scope) + ".")) return " " + choice.reference;
  }
  return "";
}

std::string advise_on(const std::string& key, bool is_flag, const Names& accepted,
                      const Selection& selection, const Registry& registry) {
  std::string advice = advise_loading(key, selection, registry);
  if (advice.empty() && is_flag) advice = advise_translating(key);
  if (!advice.empty()) return advice;
  Names candidates = is_flag ? flag_names("") : Names{"model", "plugin", "no-plugin"};
  append(candidates, accepted);
  return suggest(key, candidates,
                 "; `dshost help" + help_topic(key, selection) + "` lists the options",
                 is_flag ? "--" : "");
}

}  // namespace

Settings::Settings(Layers layers, const Selection& selection, const Registry& registry,
                   const Names& plugin_dirs) {
  for (const Choice& choice : selection.all()) add_implied(layers, choice);
  drop_rival_limit(layers, "max-steps", "max-epochs");
  drop_rival_limit(layers, "max-epochs", "max-steps");

  declare_all(layers, selection, registry.core()->manifest);
  refuse_unknown_keys(layers, selection, registry);
  for (const auto& [name, setting] : settings_) {
    if (setting.option.required && !is_set(setting.value)) {
      throw UsageError("--" + name + " is required" +
                       (setting.option.help.empty() ? "" : ": " + setting.option.help));
    }
  }
  for (const auto& [scope, metric, mode] : choose_monitors(layers, selection.all())) {
    if (metric) set(scoped(scope, "monitor"), *metric);
    set(scoped(scope, "mode"), mode);
  }
  // It is a word or a path, so its type is string.
  if (const std::string resume = text("resume"); names_a_path(resume)) {
    set("resume", layers[layers.find("", "resume")->level].path("resume", resume));
  }
  record_plugins(selection, plugin_dirs);
}

void Settings::declare(const Layers& layers, const std::string& scope, const Option& option) {
  const std::string name = scoped(scope, option.name);
  if (!settings_.emplace(name, Setting{.option = option}).second) {
    throw UsageError("a plugin declares the option " + quote(name) +
                     ", which dshost has already; its author must rename it");
  }
  set(name, layers.value(scope, option));
  if (const auto given = layers.find(scope, option.name)) {
    settings_.at(name).origin = layers[given->level].place(given->assignment->key);
  }
  accepted_keys_.push_back(name);
  accepted_keys_.push_back(general_key(scope, option.name));
}

void Settings::declare_all(const Layers& layers, const Selection& selection, const Manifest& core) {
  const Manifest& model = selection.model().manifest();
  for (Option option : core.options) {
    if (option.core_step && model.routine) option.fallback = {};
    bool is_general = false;
    for (const Choice& updater : selection.updaters()) {
      const std::string prefix = updater.manifest().scope() + ".";
      if (!option.name.starts_with(prefix)) continue;
      is_general = true;
      Option specific = option;
      specific.name.erase(0, prefix.size());
      declare(layers, updater.scope, specific);
    }
    if (!is_general) declare(layers, "", option);
  }
  for (const Choice& choice : selection.all()) {
    for (const Option& option : choice.manifest().options) declare(layers, choice.scope, option);
  }
  for (size_t level = Layers::kModelDefaults; level < layers.size(); ++level) {
    for (const Assignment& given : layers[level].assignments) {
      const std::optional<Option> argument = model.argument_for(given.key);
      if (argument && find(given.key) == nullptr) declare(layers, model.scope(), *argument);
    }
  }
}

void Settings::refuse_unknown_keys(const Layers& layers, const Selection& selection,
                                   const Registry& registry) const {
  Names accepted;
  for (const std::string& key : accepted_keys_) accepted.push_back(canonical(key));
  // The site's keys have been checked against all that is installed.
  for (size_t level = Layers::kModelDefaults; level < layers.size(); ++level) {
    const Layer& layer = layers[level];
    for (const Assignment& given : layer.assignments) {
      const std::string& key = given.key;
      if (contains(accepted, canonical(key)) || selection.is_retired(key, level) ||
          is_empty_section(given, accepted) ||
          (layer.source == Source::kModel && is_optional_default(key))) {
        continue;
      }
      const bool is_flag = layer.source == Source::kFlags;
      const std::string advice = advise_on(key, is_flag, accepted_keys_, selection, registry);
      throw UsageError((is_flag ? "the option " + quote("--" + key)
                                : layer.place(key) + ": the option " + quote(key)) +
                       " is unknown" + advice);
    }
  }
}

void Settings::record_plugins(const Selection& selection, const Names& plugin_dirs) {
  settings_["model"].option = {.name = "model", .per_node = true};  // as a plugin's path is
  set("model", selection.model().reference);
  set("accelerator", selection.accelerator().reference);
  deciding_plugins_["model"] = selection.model().file->identity();
  const Choice* data = selection.find(Kind::kData);
  deciding_plugins_["data"] = data == nullptr ? Value() : Value(data->manifest().name);
  for (const Choice& updater : selection.updaters()) {
    set(scoped(updater.scope, "name"), updater.reference);
    deciding_plugins_[scoped(updater.scope, "name")] = updater.manifest().name;
  }
  for (const Choice& choice : selection.listed()) lists_["plugin"].push_back(choice.reference);
  if (Names excluded = selection.excluded(); !excluded.empty()) {
    lists_["no-plugin"] = std::move(excluded);
  }
  if (!plugin_dirs.empty()) lists_["plugin-dir"] = plugin_dirs;
}

const Setting* Settings::find(const std::string& name) const {
  const auto found = std::ranges::find(settings_, canonical(name),
                                       [](const auto& entry) { return canonical(entry.first); });
  return found == settings_.end() ? nullptr : &found->second;
}

void Settings::set(const std::string& name, Value value) {
  Setting& setting = settings_.at(name);
  setting.text = to_text(value);
  setting.value = std::move(value);
}

}  // namespace dshost::host
