#include "host/selection.hpp"

#include <cstdlib>

#include "host/error.hpp"
#include "host/exported_model.hpp"

namespace dshost::host {
namespace {

std::string name_for(const Registry& registry, const std::string& reference) {
  const PluginRef file = registry.find(reference);
  return file ? file->manifest.name : reference;
}

[[noreturn]] void refuse_both(Kind kind, const std::string& a, const std::string& b) {
  throw UsageError("a run has one " + name_of(kind) + " plugin, but both " + quote(a) + " and " +
                   quote(b) + " were named; keep one");
}

void name_again(Choice& earlier, const Choice& later) {
  if (earlier.implied_level == later.implied_level && !earlier.implied.empty() &&
      !later.implied.empty() && earlier.implied != later.implied) {
    throw UsageError(quote(later.manifest().name) +
                     " was named by two aliases that disagree; keep one");
  }
  if (!later.implied.empty()) {
    earlier.implied = later.implied;
    earlier.implied_level = later.implied_level;
  }
  earlier.level = std::max(earlier.level, later.level);
}

// The setting that chooses the plugin of this kind, if there is one.
const char* choosing_key(Kind kind) {
  if (kind == Kind::kAccelerator) return "accelerator";
  if (kind == Kind::kOptimizer) return "optim.name";
  return kind == Kind::kSchedule ? "sched.name" : nullptr;
}

void assign(Layer& layer, const char* key, const Choice& choice, const std::string& given,
            const Registry& registry) {
  if (const Assignment* other = layer.find(key); other != nullptr && other->text != "auto") {
    const PluginRef file = registry.find(layer.reference(other->text));
    if (!file || !is_same_file(file, choice.file)) {
      refuse_both(choice.manifest().kind, other->text, given);
    }
  }
  layer.assignments.push_back({key, given});
}

// The text of one of the core's settings that name a plugin, and the level of its layer.
std::pair<std::string, size_t> named_by(const Layers& layers, const Registry& registry,
                                        const std::string& scope, const std::string& name) {
  Option option = *registry.core()->manifest.find_option(general_key(scope, name));
  option.name = name;
  const auto found = layers.find(scope, name);
  return {to_text(layers.value(scope, option)), found ? found->level : 0};
}

}  // namespace

Selection::Selection(Layers& layers, const Registry& registry, const Machine& machine) {
  choose_model(layers, registry);
  read_exclusions(layers, registry);
  add_named(layers, registry);
  add_defaults(layers, registry);
  choose_accelerator(layers, registry, machine);
  if (model_.file->exported) {
    check_compiled_for(*model_.file, accelerator_.manifest().name,
                       named_by(layers, registry, "", "precision").first);
  }
  const Names& several = model_.manifest().optimizers;
  for (const std::string& name : several.empty() ? Names{""} : several) {
    const std::string suffix = name.empty() ? "" : "." + name;
    choose_updater(layers, registry, Kind::kOptimizer, "optim" + suffix);
    choose_updater(layers, registry, Kind::kSchedule, "sched" + suffix);
  }
}

void Selection::choose_model(Layers& layers, const Registry& registry) {
  for (size_t level = layers.size(); level-- > 0;) {
    const auto& given = layers[level].model;
    if (given && model_.file) {
      retire(registry.find(layers[level].reference(*given)), model_.level - 1);
    } else if (given) {
      model_ = choose_from(layers, level, registry, *given, Kind::kModel);
    }
  }
  if (!model_.file) {
    throw UsageError("no MODEL was given; `dshost plugins --kind model` lists those installed");
  }
  Layer& defaults = layers[Layers::kModelDefaults];
  defaults.origin = "the manifest of " + quote(model_.manifest().name);
  defaults.assignments = model_.manifest().defaults;
}

void Selection::read_exclusions(const Layers& layers, const Registry& registry) {
  Names nameable = registry.names();
  for (size_t level = 0; level < layers.size(); ++level) {
    const Layer& layer = layers[level];
    for (const auto& given : layer.plugins) {
      nameable.push_back(name_for(registry, layer.reference(given)));
    }
    for (const std::string& given : layer.excluded) {
      const PluginRef file = registry.find(layer.reference(given));
      // A file may come from a machine with more plugins; a flag is more likely a slip.
      if (!file && !contains(nameable, given)) {
        if (level == layers.top()) registry.get(given);
        const std::string advice = suggest(given, nameable, "");
        if (!advice.empty()) {
          warnings_.push_back(layer.label("no-plugin") + ": there is no plugin " + quote(given) +
                              " to leave out" + advice);
        }
      }
      const std::string name = file ? file->manifest.name : given;
      exclusions_.push_back({name, level});
      retired_.push_back({.scope = name, .level = std::min(level, layers.top() - 1)});
    }
  }
}

void Selection::add_named(Layers& layers, const Registry& registry) {
  for (size_t level = Layers::kModelDefaults; level < layers.size(); ++level) {
    Layer& layer = layers[level];
    for (const std::string& given : layer.plugins) {
      if (is_excluded(name_for(registry, layer.reference(given)), level)) continue;
      Choice choice = choose_from(layers, level, registry, given);
      const Kind kind = choice.manifest().kind;
      if (kind == Kind::kModel) {
        throw UsageError(quote(given) + " is a model; give it as MODEL, without --plugin");
      }
      if (const char* key = choosing_key(kind)) {
        assign(layer, key, choice, given, registry);
      } else {
        add_to_list(std::move(choice));
      }
    }
  }
}

void Selection::add_to_list(Choice choice) {
  const Manifest& manifest = choice.manifest();
  const auto rival = std::ranges::find_if(listed_, [&](const Choice& other) {
    return other.manifest().name == manifest.name ||
           (other.manifest().kind == manifest.kind && manifest.kind != Kind::kCallback);
  });
  if (rival == listed_.end()) {
    listed_.push_back(std::move(choice));
  } else if (is_same_file(rival->file, choice.file)) {
    name_again(*rival, choice);
  } else if (rival->level < choice.level) {
    retire(rival->file, choice.level - 1);
    *rival = std::move(choice);
  } else if (rival->level == choice.level && rival->manifest().name == manifest.name) {
    throw UsageError("both " + rival->file->path.string() + " and " + choice.file->path.string() +
                     " are named " + quote(manifest.name) + "; keep one");
  } else if (rival->level == choice.level) {
    refuse_both(manifest.kind, rival->manifest().name, manifest.name);
  }
}

void Selection::add_defaults(Layers& layers, const Registry& registry) {
  const auto is_wanted = [&](const std::string& name) {
    const auto has_name = [&](const Choice& choice) { return choice.manifest().name == name; };
    return !is_excluded(name, 0) && std::ranges::none_of(listed_, has_name);
  };
  const std::string& data = model_.manifest().data;
  if (!data.empty() && find(Kind::kData) == nullptr && is_wanted(data)) {
    add_to_list(choose_from(layers, Layers::kModelDefaults, registry, data, Kind::kData));
  }
  Names names = layers[Layers::kSiteDefaults].plugins;
  names.insert(names.end(), {"ckpt", "progress", "logger"});
  for (const PluginRef& file : registry.files()) {
    const char* variable = std::getenv(file->manifest.default_if_env.c_str());
    if (variable != nullptr && *variable != '\0') names.push_back(file->manifest.name);
  }
  for (const std::string& name : names) {
    if (!is_wanted(name_for(registry, name))) continue;
    const PluginRef file = registry.find(name);
    if (!file) {
      warnings_.push_back("the default plugin " + quote(name) + " is not installed");
    } else if (const char* key = choosing_key(file->manifest.kind)) {
      layers[Layers::kModelDefaults].assignments.push_back({key, name});
    } else if (file->manifest.kind != Kind::kModel) {
      add_to_list(choose(registry, name));
    }
  }
}

void Selection::choose_accelerator(const Layers& layers, const Registry& registry,
                                   const Machine& machine) {
  auto [given, level] = named_by(layers, registry, "", "accelerator");
  if (given == "auto" && model_.file->exported) given = model_.file->exported->device;
  if (given == "auto") {
    const bool has_gpu = !is_excluded("cuda", 0) && machine.count_gpus() > 0;
    given = has_gpu ? "cuda" : "cpu";
    if (has_gpu && !registry.find(given)) {
      throw UsageError(
          "there is a GPU but no cuda plugin; install a dshost that was built with one, or pass "
          "--accelerator cpu");
    }
  }
  accelerator_ = needed(choose_from(layers, level, registry, given, Kind::kAccelerator));
  for (size_t lower = 0; lower < level; ++lower) {
    if (const Assignment* replaced = layers[lower].find("accelerator")) {
      retire(registry.find(layers[lower].reference(replaced->text)), level - 1);
    }
  }
}

void Selection::choose_updater(const Layers& layers, const Registry& registry, Kind kind,
                               const std::string& scope) {
  const auto [given, level] = named_by(layers, registry, scope, "name");
  updaters_.push_back(needed(choose_from(layers, level, registry, given, kind)));
  updaters_.back().scope = scope;
  if (level == 0) return;
  const Option& option = *registry.core()->manifest.find_option(choosing_key(kind));
  retire(registry.find(to_text(option.fallback)), level - 1);
  for (size_t lower = 0; lower < level; ++lower) {
    for (const std::string& key : {scoped(scope, "name"), option.name}) {
      if (const Assignment* replaced = layers[lower].find(key)) {
        retire(registry.find(layers[lower].reference(replaced->text)), level - 1);
      }
    }
  }
}

void Selection::use_strategy(const std::string& name, const Registry& registry) {
  std::erase_if(listed_,
                [](const Choice& each) { return each.manifest().kind == Kind::kStrategy; });
  listed_.push_back(needed(choose(registry, name, Kind::kStrategy)));
}

bool Selection::is_excluded(const std::string& name, size_t level) const {
  return std::ranges::any_of(
      exclusions_, [&](const Exclusion& each) { return each.name == name && each.level >= level; });
}

Choice Selection::needed(Choice choice) const {
  const Manifest& manifest = choice.manifest();
  if (is_excluded(manifest.name, choice.level)) {
    throw UsageError("no-plugin leaves out " + quote(manifest.name) + ", but a run needs " +
                     with_article(name_of(manifest.kind)) + "; name another with --plugin");
  }
  return choice;
}

void Selection::retire(const PluginRef& file, size_t level) {
  if (file) retired_.push_back({file->manifest.scope(), file, level});
}

bool Selection::is_retired(const std::string& key, size_t level) const {
  const std::string name = canonical(key);
  const auto is_its_key = [&](const Option& option) {
    return name.ends_with("." + canonical(option.name));
  };
  return std::ranges::any_of(retired_, [&](const Retired& each) {
    return level <= each.level && name.starts_with(canonical(each.scope) + ".") &&
           (!each.file || std::ranges::any_of(each.file->manifest.options, is_its_key));
  });
}

std::vector<Choice> Selection::all() const {
  std::vector<Choice> choices{accelerator_, model_};
  choices.insert(choices.end(), listed_.begin(), listed_.end());
  choices.insert(choices.end(), updaters_.begin(), updaters_.end());
  return choices;
}

const Choice* Selection::find(Kind kind) const {
  const auto found =
      std::ranges::find(listed_, kind, [](const Choice& each) { return each.manifest().kind; });
  return found == listed_.end() ? nullptr : &*found;
}

Names Selection::excluded() const {
  Names loaded;
  for (const Choice& choice : all()) loaded.push_back(choice.manifest().name);
  Names names;
  for (const auto& [name, level] : exclusions_) {
    if (!contains(loaded, name) && !contains(names, name)) names.push_back(name);
  }
  return names;
}

}  // namespace dshost::host
