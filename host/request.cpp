#include "host/request.hpp"

#include "host/config_file.hpp"
#include "host/error.hpp"

namespace dshost::host {
namespace {

Names collect_plugin_dirs(const Layers& layers) {
  Names folders;
  for (size_t level = layers.size(); level-- > 0;) {
    for (const std::string& given : layers[level].plugin_dirs) {
      if (given.empty())
        throw UsageError(layers[level].label("plugin-dir") + ": the path is empty");
      std::string folder = absolute_path(given, layers[level].folder);
      if (!contains(folders, folder)) folders.push_back(std::move(folder));
    }
  }
  return folders;
}

bool is_switch(const std::string& name, const Registry& registry) {
  const Option* option = registry.core()->manifest.find_option(name);
  const size_t dot = name.find('.');
  if (option == nullptr && dot != std::string::npos) {
    const PluginRef owner = registry.find(name.substr(0, dot));
    if (owner) option = owner->manifest.find_option(name.substr(dot + 1));
  }
  return option != nullptr && option->type == OptionType::kBool;
}

bool is_model(const std::string& reference, const Registry& registry) {
  const PluginRef file = registry.find(reference);
  return file && file->manifest.kind == Kind::kModel;
}

// In `--model.bias toy` the parser cannot know that the flag is a switch: that depends on the
// model.
void reclaim_model(CommandLine& line, const Registry& registry, bool configured) {
  for (auto flag = line.flags.rbegin(); flag != line.flags.rend(); ++flag) {
    if (!flag->is_setting || !flag->took_next_word) continue;
    const std::string word = *flag->value;
    if (word == "true" || word == "false") continue;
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
  if (line.command.empty() && !registry.find(first)) {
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

Request read_request(CommandLine line, const Installation& installation, const char* plugin_path) {
  std::vector<Layer> files;
  for (const std::string& file : line.values("config")) files.push_back(read_config(file));
  const bool configured =
      std::ranges::any_of(files, [](const Layer& file) { return file.model.has_value(); });
  Layers layers(std::move(files), line.layer());

  Names plugin_dirs = collect_plugin_dirs(layers);
  Registry registry =
      Registry::scan(installation.core, search_path(plugin_dirs, plugin_path, installation));
  if (line.operands.empty()) {
    reclaim_model(line, registry, configured);
    layers[layers.top()] = line.layer();
  }
  check_operands(line, registry);
  return {std::move(line), std::move(layers), std::move(plugin_dirs), std::move(registry)};
}

}  // namespace dshost::host
