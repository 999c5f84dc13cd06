// Runs one of SLURM's programs, without a shell.
#pragma once

#include <chrono>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <vector>

namespace slurm {

inline constexpr std::chrono::minutes kToolPatience{1};

// As in a container. To try again is of no use.
struct MissingTool : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Returns its standard output. Throws std::runtime_error, with the command and all that it printed,
// if it cannot be started, fails, takes longer than `patience` or is stopped.
std::string run_tool(const std::vector<std::string>& command,
                     std::chrono::milliseconds patience = kToolPatience,
                     const std::stop_token& stop = {});

}  // namespace slurm
