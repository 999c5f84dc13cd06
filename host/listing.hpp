// The texts of `dshost plugins`, `dshost help` and `--version`, made from manifests alone.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "host/registry/registry.hpp"

namespace dshost::host {

// By kind and name, broken files last. `filter` is part of a name or an alias.
std::vector<PluginRef> matching_plugins(const Registry& registry, const std::string& filter,
                                        const std::optional<std::string>& kind);

std::string plugin_table(const std::vector<PluginRef>& files);
std::string plugin_json(const std::vector<PluginRef>& files);

// The general help, if the command is empty or has none of its own.
std::string command_help(const std::string& command, const Registry& registry);
// Of the option with this full name, or of a group such as "optim". Empty if there is none.
std::string option_help(const std::string& topic, const Registry& registry);
std::string plugin_help(const PluginFile& file);
std::string version_text(const Registry& registry);

}  // namespace dshost::host
