// `dshost check`: a plugin's conformance test. No code of the plugin runs in this process.
#pragma once

#include <ostream>

#include "host/command_line.hpp"
#include "host/registry.hpp"
#include "host/signals.hpp"

namespace dshost::host::check {

// Prints a line for each check as it ends, and returns the exit status.
int run_check(const CommandLine& line, const Registry& registry, const StopSignals& signals,
              std::ostream& out);

}  // namespace dshost::host::check
