// Where this process stands according to --nodes, or to the variables of torchrun, mpirun or
// Kubernetes, in that order. All of them go before a scheduler's plugin.
#pragma once

#include <optional>

#include "host/command_line.hpp"
#include "host/machine.hpp"
#include "host/topology.hpp"

namespace dshost::host {

// Nothing if neither flags nor variables speak of other processes.
std::optional<Placement> read_placement(const CommandLine& line, const Environment& environment);

// Names the torchrun agent that started this process, for as long as that agent lives. It outlasts
// every restart, even one for a node that joins, which torchrun does not count.
std::optional<std::string> read_agent(const Environment& environment);

bool is_started_by_mpirun(const Environment& environment);

}  // namespace dshost::host
