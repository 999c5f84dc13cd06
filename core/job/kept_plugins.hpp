// A run keeps a copy of each plugin that did not come with dshost, so that it can go on, or be
// packed, where the original is missing or has been rebuilt.
#pragma once

#include <filesystem>
#include <string>

namespace dshost {

inline constexpr const char* kKeptPluginsFolder = "run-plugins";

// The `name`, `version`, `hash` and original `path` of each one that the latest start loaded.
inline std::filesystem::path kept_plugins_index(const std::filesystem::path& run) {
  return run / kKeptPluginsFolder / "index.json";
}

inline std::filesystem::path kept_plugin(const std::filesystem::path& run, const std::string& name,
                                         const std::string& hash) {
  return run / kKeptPluginsFolder / (name + "-" + hash + ".so");
}

}  // namespace dshost
