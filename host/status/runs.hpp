// `dshost runs [DIR]`.
#pragma once

#include "host/config/command_line.hpp"
#include "host/status/run.hpp"

namespace dshost::host::status {

std::string list_runs(const CommandLine& line);

// Orders a search's trials, the best first, and gives their table.
std::string rank_trials(std::vector<Run>& trials);

// What --sort and --column take, besides metrics and settings.
inline Names own_columns() { return {"run", "model", "state", "step", "left", "changed", "score"}; }

}  // namespace dshost::host::status
