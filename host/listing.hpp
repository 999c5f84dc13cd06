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

std::string general_help(const Registry& registry);
std::string check_help();
std::string status_help(const std::string& command);  // one of status_commands()
std::string plugin_help(const PluginFile& file);
std::string version_text(const Registry& registry);

}  // namespace dshost::host
