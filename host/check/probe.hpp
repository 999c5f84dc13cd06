// `dshost check-probe`: what `dshost check` does in a child, because it runs a plugin's code.
//
//   load PLUGIN                      loads it, and looks for all that it imports
//   entry PLUGIN                     looks at the table of its entry point
//   run PLUGIN FINDINGS ARGUMENT...  a run, with the inspector in the plugin's place
#pragma once

#include <string>

#include "host/base/signals.hpp"
#include "host/registry/registry.hpp"

namespace dshost::host::check {

// The exit status of a `load` or `entry` that found no fault. A plugin that calls exit(0) is one.
inline constexpr int kProbePassed = 80;

// Returns the exit status. A fault is thrown, as any command's error is.
int run_probe(const std::string& program, const Names& operands, const StopSignals& signals);

}  // namespace dshost::host::check
