// Where this process stands according to --nodes, or to the variables of torchrun, mpirun or
// Kubernetes, in that order. All of them go before a scheduler's plugin.
#pragma once

#include <functional>
#include <optional>

#include "host/command_line.hpp"
#include "host/topology.hpp"

namespace dshost::host {

// Like getenv.
using Environment = std::function<const char*(const char*)>;

// Nothing if neither flags nor variables speak of other processes.
std::optional<Placement> read_placement(const CommandLine& line, const Environment& environment);

}  // namespace dshost::host
