#include "host/config/packed_model.hpp"

#include "core/store/pack.hpp"
#include "host/base/error.hpp"
#include "host/base/log.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

bool names_other_data(const json& pack, const Layers& layers) {
  return std::ranges::any_of(pack.at("data").items(), [&](const auto& entry) {
    const auto given = layers.find("", entry.key());
    return given && given->level > Layers::kModelDefaults;
  });
}

bool is_required(const std::string& key, const Manifest& model) {
  return std::ranges::any_of(model.options, [&](const Option& option) {
    return option.required && scoped(model.scope(), option.name) == key;
  });
}

PluginRef packed_plugin(const fs::path& file, const Registry& registry) {
  PluginRef plugin = registry.find(file);
  if (plugin->problem.empty()) return plugin;
  throw UsageError(plugin->problem + ". Rebuild the model, and pack these weights with the new " +
                   "FILE.so by `dshost pack " + shell_quote(file.parent_path().string()) +
                   " --model FILE.so -o DIR`");
}

Layer layer_of(const json& pack, const fs::path& folder, const Manifest& model,
               const Layers& layers) {
  Layer layer{.source = Source::kFile, .origin = folder / store::kPackFile, .folder = folder};
  if (const json& data = pack.at("data_plugin"); !data.is_null()) {
    layer.plugins.push_back(data.at("file").is_null() ? data.at("name").get<std::string>()
                                                      : "./" + data.at("file").get<std::string>());
  }
  for (const auto& [key, value] : pack.at("settings").items()) {
    layer.assignments.push_back(assignment_of(key, value));
  }
  // The run's validation file must not go along with other data than the run's.
  const bool keeps_data = !names_other_data(pack, layers);
  for (const auto& [key, value] : pack.at("data").items()) {
    if (keeps_data || is_required(key, model)) {
      layer.assignments.push_back(assignment_of(key, value));
    }
  }
  return layer;
}

// They go above all config files, since a run's config.json says that there is no --init-from.
void add_own_files(const json& pack, const fs::path& folder, size_t level, bool trains,
                   Layers& layers) {
  const auto given_beside = [&](const std::string& key) {
    const auto given = layers.find("", key);
    return given && given->level >= level && !given->assignment->is_none() ? given : std::nullopt;
  };
  if (const auto other = given_beside("init-from")) {
    std::error_code absent;
    if (!equivalent(fs::path(layers[other->level].path("init-from", other->assignment->text)),
                    folder, absent)) {
      throw UsageError("the packed model " + folder.string() +
                       " brings its own weights; leave out " +
                       layers[other->level].label("init-from"));
    }
  }
  std::vector<Assignment> own{{"init-from", folder}};
  for (const auto& [key, name] : pack.at("paths").items()) {
    if (!given_beside(key)) own.push_back({key, folder / name.get<std::string>()});
  }
  // The run directory may hold a run that has trained these weights further.
  if (!trains && !given_beside("resume")) own.push_back({"resume", "never"});
  std::ranges::copy(own, std::back_inserter(layers[layers.top()].assignments));
}

}  // namespace

json open_packed_model(Layers& layers, const Registry& registry, bool trains) {
  size_t level = layers.top();
  while (level > 0 && !layers[level].model) --level;
  std::optional<std::string>& given = layers[level].model;
  if (!given || given->empty()) return nullptr;
  const fs::path folder = layers[level].path("model", *given);
  if (!store::is_pack(folder)) return nullptr;
  // The working directory must not supply code in place of an installed plugin.
  if (!registry.is_path(*given) && registry.find(*given)) {
    report(DSH_LOG_WARNING, quote(*given) + " is both an installed plugin and a packed model's " +
                                "folder. The plugin is used; to use the folder, write ./" + *given);
    return nullptr;
  }
  json pack = store::read_pack(folder);
  store::verify_pack(folder, pack);
  given = folder / pack.at("model").at("file").get<std::string>();
  Layer settings = layer_of(pack, folder, packed_plugin(*given, registry)->manifest, layers);
  add_own_files(pack, folder, level, trains, layers);
  layers.add_file_below(std::move(settings));
  return pack;
}

}  // namespace dshost::host
