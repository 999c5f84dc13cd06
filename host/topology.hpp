// How many ranks there are, and which of them this process starts.
#pragma once

#include <optional>
#include <string>

#include "host/selection.hpp"

namespace dshost::host {

inline constexpr int kMostProcesses = 1 << 20;
inline constexpr int kLastPort = 65535;

// Where a scheduler or the user put this process; see dshost/cluster.h.
struct Placement {
  int process_count = 1;
  int process = 0;
  int local_count = 1;
  int local_process = 0;
  int port = 0;
  std::string host;
  std::string job_id;
  int cores = 0;  // that are this process's alone; 0 if unknown
  int gpus = 0;   // likewise, though it may see its neighbours' too
  int restarts = 0;
  bool is_task = false;          // a scheduler started it, though perhaps no other
  bool one_rank = false;         // even if it is alone on its node, unless it has several `gpus`
  bool store_is_served = false;  // torchrun holds the port, so process 0 takes a free one

  bool is_single_node() const { return local_count == process_count; }
};

struct Topology {
  Placement placement;
  int ranks = 1;  // that this process starts

  int world_size() const { return placement.process_count * ranks; }
  int local_size() const { return placement.local_count * ranks; }
  // `index` counts this process's ranks.
  int rank(int index) const { return placement.process * ranks + index; }
  int local_rank(int index) const { return placement.local_process * ranks + index; }
};

// Also settles the strategy, which both decides the number of ranks and follows from it.
Topology arrange_ranks(Selection& selection, const Layers& layers, const Registry& registry,
                       const Machine& machine, const Placement& placement);

}  // namespace dshost::host
