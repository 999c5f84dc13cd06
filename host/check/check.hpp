// `dshost check`: a plugin's conformance test. No code of the plugin runs in this process.
#pragma once

#include <ostream>

#include "host/base/signals.hpp"
#include "host/config/command_line.hpp"
#include "host/registry/registry.hpp"

namespace dshost::host::check {

// In the order in which they are made.
Names check_names();

// Prints a line for each check as it ends, and returns the exit status.
int run_check(const CommandLine& line, const Registry& registry, const StopSignals& signals,
              std::ostream& out);

}  // namespace dshost::host::check
