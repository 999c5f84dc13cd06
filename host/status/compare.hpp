// `dshost compare RUN...`.
#pragma once

#include "host/config/command_line.hpp"

namespace dshost::host::status {

std::string compare_runs(const CommandLine& line);

}  // namespace dshost::host::status
