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
  throw UsageError(plugin->problem + ". `dshost pack " + shell_quote(file.parent_path().string()) +
                   " --model FILE -o DIR` packs the same weights with another build of the model");
}

Layer layer_of(const json& pack, const fs::path& folder, const Manifest& model,
               const Layers& layers) {
  Layer layer{.source = Source::kFile,
              .origin = folder / store::kPackFile,
              .folder = folder,
              .assignments = {{"init-from", "."}}};
  if (const json& data = pack.at("data_plugin"); !data.is_null()) {
    layer.plugins.push_back(data.at("file").is_null() ? data.at("name").get<std::string>()
                                                      : "./" + data.at("file").get<std::string>());
  }
  for (const char* part : {"settings", "paths"}) {
    for (const auto& [key, value] : pack.at(part).items()) {
      layer.assignments.push_back(assignment_of(key, value));
    }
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

}  // namespace

void open_packed_model(Layers& layers, const Registry& registry) {
  size_t level = layers.top();
  while (level > 0 && !layers[level].model) --level;
  std::optional<std::string>& given = layers[level].model;
  if (!given || given->empty()) return;
  const fs::path folder = layers[level].path("model", *given);
  if (!store::is_pack(folder)) return;
  // The working directory must not supply code in place of an installed plugin.
  if (!registry.is_path(*given) && registry.find(*given)) {
    report(DSH_LOG_WARNING, quote(*given) + " is taken for the installed plugin; for the packed " +
                                "model in the folder of that name, write ./" + *given);
    return;
  }
  const json pack = store::read_pack(folder);
  store::verify_pack(folder, pack);
  given = folder / pack.at("model").at("file").get<std::string>();
  layers.add_file_below(layer_of(pack, folder, packed_plugin(*given, registry)->manifest, layers));
}

}  // namespace dshost::host
