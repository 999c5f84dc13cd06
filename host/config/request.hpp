// A run as the user asked for it: the command line, its config files, and the plugins in reach.
#pragma once

#include <string>

#include "host/config/command_line.hpp"
#include "host/config/layers.hpp"
#include "host/registry/registry.hpp"

namespace dshost::host {

struct Request {
  CommandLine line;
  Layers layers;
  Names plugin_dirs;  // the user's: absolute, in search order
  Registry registry;
};

Request read_request(CommandLine line);

// For commands that start no run. Broken site defaults cost them only a warning.
Registry plugins_in_reach(const CommandLine& line);

}  // namespace dshost::host
