#include "host/config/copied_run.hpp"

#include <dshost/sdk/run_layout.hpp>

#include "core/job/kept_plugins.hpp"
#include "host/base/json_file.hpp"
#include "host/base/log.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

bool is_of_a_run(const Layer& layer) {
  return layer.source == Source::kFile && fs::path(layer.origin).filename() == kConfigFile &&
         holds_a_run(layer.folder);
}

bool is_missing(const std::string& path) {
  std::error_code unreadable;
  return !fs::exists(path, unreadable);
}

// The references to try in place of `given`, best first.
Names stand_ins(const std::string& given, const fs::path& run) {
  json index = read_object(kept_plugins_index(run));
  for (json& kept : index["plugins"]) {
    if (!kept.is_object() || (kept["path"] != given && kept["name"] != given)) continue;
    if (!kept["name"].is_string() || !kept["hash"].is_string()) break;
    return {kept_plugin(run, kept["name"], kept["hash"]), kept["name"]};
  }
  return {fs::path(given).stem()};  // version 1.0 kept no index
}

void relocate(std::string& given, const Layer& layer, const Registry& registry) {
  const bool is_lost = registry.is_path(given)
                           ? given.ends_with(".so") && is_missing(layer.reference(given, registry))
                           : given != "auto" && !registry.find(given);
  if (!is_lost) return;
  for (const std::string& other : stand_ins(given, absolute_path(layer.folder))) {
    const PluginRef file = registry.find(other);
    if (!file || !file->problem.empty()) continue;
    report(DSH_LOG_INFO, "the run's plugin " + given + " is not here, so " + file->path.string() +
                             " takes its place");
    given = other;
    return;
  }
}

bool names_a_plugin(const std::string& key) {
  return key == "accelerator" ||
         (key.ends_with(".name") && (key.starts_with("optim.") || key.starts_with("sched.")));
}

}  // namespace

void drop_missing_plugin_folders(Layer& layer) {
  if (!is_of_a_run(layer)) return;
  std::erase_if(layer.plugin_dirs, [&](const std::string& folder) {
    return is_missing(layer.path("plugin-dir", folder));
  });
}

void relocate_plugins(Layer& layer, const Registry& registry) {
  if (!is_of_a_run(layer)) return;
  if (layer.model) relocate(*layer.model, layer, registry);
  for (std::string& plugin : layer.plugins) relocate(plugin, layer, registry);
  for (Assignment& each : layer.assignments) {
    if (names_a_plugin(each.key) && !each.is_none()) relocate(each.text, layer, registry);
  }
}

}  // namespace dshost::host
