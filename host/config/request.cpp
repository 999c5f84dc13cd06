#include "host/config/request.hpp"

#include <cstdlib>

#include "core/store/pack.hpp"
#include "host/base/error.hpp"
#include "host/base/log.hpp"
#include "host/config/config_file.hpp"
#include "host/config/copied_run.hpp"
#include "host/config/packed_model.hpp"
#include "host/config/site.hpp"

namespace dshost::host {
namespace {

Names collect_plugin_dirs(const Layers& layers) {
  Names folders;
  for (size_t level = layers.size(); --level > Layers::kSiteDefaults;) {
    for (std::string& folder : layers[level].plugin_folders()) {
      if (!contains(folders, folder)) folders.push_back(std::move(folder));
    }
  }
  return folders;
}

Layer site_defaults() {
  return read_site_defaults(Installation::of_this_program().site_defaults,
                            std::getenv(kSiteVariable));
}

// The site's folders extend the installation: they come after all of the user's.
Registry scan(const Names& plugin_dirs, const Layer& site) {
  const Installation installation = Installation::of_this_program();
  auto folders = search_path(plugin_dirs, std::getenv("DSHOST_PLUGIN_PATH"), installation);
  folders.insert(std::ranges::find(folders, installation.plugins), site.plugin_dirs.begin(),
                 site.plugin_dirs.end());
  return Registry::scan(installation.core, folders);
}

bool is_switch(const std::string& name, const Registry& registry) {
  const Option* option = find_installed_option(name, registry);
  return option != nullptr && option->type == OptionType::kBool;
}

bool is_model(const std::string& reference, const Registry& registry) {
  const PluginRef file = registry.find(reference);
  return (file && file->manifest.kind == Kind::kModel) || store::is_pack(reference);
}

// In `--model.bias toy` the parser cannot know that the flag is a switch: that depends on the
// model.
void reclaim_model(CommandLine& line, const Registry& registry, bool configured) {
  for (auto flag = line.flags.rbegin(); flag != line.flags.rend(); ++flag) {
    if (!flag->is_setting || !flag->took_next_word) continue;
    const std::string word = *flag->value;
    if (read_bool(word)) continue;
    if (is_switch(flag->name, registry) || (!configured && is_model(word, registry))) {
      line.operands.push_back(word);
      *flag = {.name = flag->name, .is_setting = true};
      return;
    }
  }
}

void check_operands(const CommandLine& line, const Registry& registry) {
  if (line.operands.empty()) return;
  const std::string& first = line.operands.front();
  if (line.command.empty() && !registry.find(first) && !store::is_pack(first)) {
    const bool like_a_command = !nearest(first, all_commands()).empty() &&
                                nearest(first, registry.names(Kind::kModel)).empty();
    if (like_a_command || line.operands.size() > 1) {
      throw UsageError("unknown command " + quote(first) +
                       suggest(first, all_commands(), "; use " + either(all_commands())));
    }
  }
  if (line.operands.size() > 1) {
    throw UsageError("a run has one MODEL, but both " + quote(first) + " and " +
                     quote(line.operands[1]) + " were given; each plugin needs its own --plugin");
  }
}

}  // namespace

Request read_request(CommandLine line) {
  std::vector<Layer> files;
  for (const std::string& file : line.values("config")) files.push_back(read_config(file));
  std::ranges::for_each(files, drop_missing_plugin_folders);
  const bool configured =
      std::ranges::any_of(files, [](const Layer& file) { return file.model.has_value(); });
  Layers layers(std::move(files), line.layer(), site_defaults());

  Names plugin_dirs = collect_plugin_dirs(layers);
  Registry registry = scan(plugin_dirs, layers[Layers::kSiteDefaults]);
  if (line.operands.empty()) {
    reclaim_model(line, registry, configured);
    layers[layers.top()] = line.layer();
  }
  check_operands(line, registry);
  for (size_t level = Layers::kModelDefaults + 1; level < layers.top(); ++level) {
    relocate_plugins(layers[level], registry);
  }
  open_packed_model(layers, registry, line.is_fit());
  return {std::move(line), std::move(layers), std::move(plugin_dirs), std::move(registry)};
}

Registry plugins_in_reach(const CommandLine& line) {
  Layer site;
  try {
    site = site_defaults();
  } catch (const UsageError& error) {
    report(DSH_LOG_WARNING, error.what());
  }
  return scan(line.values("plugin-dir"), site);
}

}  // namespace dshost::host
