// How many ranks there are, and which of them this process starts.
#pragma once

#include "host/plan/placement.hpp"
#include "host/plan/selection.hpp"

namespace dshost::host {

struct Topology {
  Placement placement;
  int ranks = 1;  // that this process starts

  int world_size() const { return placement.process_count * ranks; }
  int local_size() const { return placement.local_count * ranks; }
  // `index` counts this process's ranks.
  int rank(int index) const { return placement.process * ranks + index; }
  int local_rank(int index) const { return placement.local_process * ranks + index; }
};

Topology arrange_ranks(const Selection& selection, const Machine& machine,
                       const Placement& placement);

}  // namespace dshost::host
