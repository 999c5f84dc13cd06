// A .pt2 file as MODEL: the `exported` plugin, under the name and with the defaults that it gives.
#pragma once

#include <filesystem>
#include <string>

#include "host/registry.hpp"

namespace dshost::host {

inline bool is_exported_model(std::string_view reference) { return reference.ends_with(".pt2"); }

// Runs none of its code. `runner` is the `exported` plugin, or null if that is not installed.
PluginFile inspect_exported_model(const std::filesystem::path& path, const PluginRef& runner);

// Throws a UsageError unless the model was compiled for these.
void check_compiled_for(const PluginFile& model, const std::string& accelerator,
                        const std::string& precision);

}  // namespace dshost::host
