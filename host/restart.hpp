// `--resume never` and `--resume PATH` say how a run begins. Once it has, a restart by dshost or by
// a scheduler must go on from the run's own checkpoints.
#pragma once

#include "host/plan.hpp"
#include "host/run_directory.hpp"

namespace dshost::host {

// For a run that is known to have begun in this directory.
void resume_from_newest(Plan& plan, const RunDirectory& directory);

// Call it once rank 0 has accepted the directory, so that a requeue can tell.
void record_beginning(const Plan& plan, const RunDirectory& directory);

// If the scheduler or torchrun has started this job again, and this command of it had begun its
// run.
void resume_after_requeue(Plan& plan, const RunDirectory& directory);

}  // namespace dshost::host
