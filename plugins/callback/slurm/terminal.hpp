// Tells a command that was typed into `srun --pty bash` from a task behind a wrapper that forks.
#pragma once

namespace slurm {

// `task` is the process that srun started: this one, or an ancestor.
bool is_typed_into_task(int task);

}  // namespace slurm
