// What SLURM says of the job in which a run was last started.
#pragma once

#include "host/status/input_file.hpp"

namespace dshost::host::status {

// `recorded` is the invocation's "slurm". The result is null outside SLURM. Its "state" is null if
// squeue is missing or slow, or has forgotten the job.
json ask_about_job(const json& recorded);

// Whether the last start in this end of a rank's log stopped ahead of its job's time limit.
bool stopped_for_time_limit(std::string_view log);

}  // namespace dshost::host::status
