// Loading: the first moment at which a plugin's code runs. Nothing is ever unloaded.
#pragma once

#include <dshost/plugin.h>

#include "host/registry/registry.hpp"

namespace dshost::host {

// Loads the file, after the LibTorch that it needs, and finds a symbol. Throws UsageError.
void* load_symbol(const PluginFile& file, const char* symbol);

const dsh_plugin& load_plugin(const PluginFile& file);

}  // namespace dshost::host
