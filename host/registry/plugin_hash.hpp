// What tells one build of a plugin from another.
#pragma once

#include <string>

#include "host/registry/registry.hpp"

namespace dshost::host {

// Of the plugin's file, or of the model's file that it runs.
std::string hash_of_build(const PluginFile& file);

// Whether it lies among the plugins that came with this dshost.
bool is_shipped(const PluginFile& file);

// Its manifest's, or dshost's own for a shipped plugin. It may be empty.
std::string version_of(const PluginFile& file);

}  // namespace dshost::host
