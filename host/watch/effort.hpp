// What the kernel knows of a process's work, with that of its threads and descendants.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>

namespace dshost::host {

struct Effort {
  std::chrono::duration<double> processor_time{};
  int64_t bytes = 0;     // read and written
  bool is_held = false;  // now, by a disk, a file server, a debugger or unread output
  bool sleeps = false;   // its main thread, now, for a time that it chose
};

Effort measure_effort(pid_t process);

}  // namespace dshost::host
