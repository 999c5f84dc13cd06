#pragma once

#include <string>

#include "host/base/signals.hpp"
#include "host/base/text.hpp"

namespace dshost::host {

// The whole program. Reports any error, and returns the exit status.
int run_command(const std::string& program, const Names& arguments, const StopSignals& signals);

}  // namespace dshost::host
