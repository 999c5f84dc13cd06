// A run as the user asked for it: the command line, its config files, and the plugins in reach.
#pragma once

#include <string>

#include "host/command_line.hpp"
#include "host/layers.hpp"
#include "host/registry.hpp"

namespace dshost::host {

struct Request {
  CommandLine line;
  Layers layers;
  Names plugin_dirs;  // the user's: absolute, in search order
  Registry registry;
};

// `plugin_path` is DSHOST_PLUGIN_PATH, and may be null.
Request read_request(CommandLine line, const Installation& installation, const char* plugin_path);

// For commands that start no run. Broken site defaults cost them only a warning.
Registry plugins_in_reach(const Names& plugin_dirs, const Installation& installation,
                          const char* plugin_path);

}  // namespace dshost::host
