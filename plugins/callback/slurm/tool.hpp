// Runs one of SLURM's programs, without a shell.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace slurm {

// Returns its standard output. Throws std::runtime_error, with the command and all that it printed,
// if it cannot be started, fails or takes longer than `patience`.
std::string run_tool(const std::vector<std::string>& command,
                     std::chrono::milliseconds patience = std::chrono::minutes(1));

}  // namespace slurm
