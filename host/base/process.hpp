// The processes that the host forks.
#pragma once

#include <sys/types.h>

namespace dshost::host {

// Like fork, but the kernel kills the child when its parent ends. Throws with the words `failure`.
pid_t fork_child(const char* failure);

// mpirun kills a process and its group one second after TERM, which is too soon for a save. So the
// process that it started only stands in for the launcher, which runs in a session of its own.
//
// Forks, and returns in the child. The parent notes stop signals for it, as any process that shares
// the StopSignals does, and ends as the child ends. To kill the parent kills the child.
void leave_stand_in();

// From now on, to kill the stand-in only asks the launcher to save and stop.
void outlive_stand_in();

}  // namespace dshost::host
