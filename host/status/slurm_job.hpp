// What SLURM says of the job in which a run was last started.
#pragma once

#include <chrono>

#include "host/status/input_file.hpp"

namespace dshost::host::status {

// One call of squeue, however many jobs there are. Each of `recorded` is an invocation's "slurm".
// Its answer is null outside SLURM, and has a null "state" if squeue is missing or slow, or has
// forgotten the job.
std::vector<json> ask_about_jobs(const std::vector<json>& recorded,
                                 std::chrono::milliseconds patience);

// Whether the job of such an answer has yet to start, or to start again.
bool is_queued(const json& job);

// Whether the last start in this end of a rank's log stopped ahead of its job's time limit.
bool stopped_for_time_limit(std::string_view log);

}  // namespace dshost::host::status
