// What this process has to run on.
#pragma once

#include <functional>

namespace dshost::host {

struct Machine {
  int cores = 1;
  // A function, because asking the driver can take seconds and most runs on the CPU need not.
  std::function<int()> count_gpus = [] { return 0; };

  // Cores are those of the affinity mask. GPUs are counted once, on first use.
  static Machine probe();
};

// Call it first in a forked child: the kernel then kills the child when `parent` ends.
void die_with_parent(int parent);

}  // namespace dshost::host
