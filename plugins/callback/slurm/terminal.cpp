#include "terminal.hpp"

#include <unistd.h>

#include <fstream>

namespace slurm {

// A task leads a session only if srun gave it a terminal, and a shell at a terminal puts each
// command into a process group of its own.
bool is_typed_into_task(int task) {
  const pid_t session = ::getsid(task);
  // A container may number its processes afresh.
  if (session < 0) return std::ifstream("/dev/tty").is_open();
  return session == task && ::getpgrp() != task;
}

}  // namespace slurm
