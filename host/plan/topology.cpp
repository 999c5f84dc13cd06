#include "host/plan/topology.hpp"

#include "host/base/error.hpp"

namespace dshost::host {
namespace {

constexpr int kDefaultCpuRanks = 2;

// Zero if the run is not on GPUs.
int usable_gpus(const Manifest& accelerator, const Machine& machine) {
  if (!accelerator.uses_gpus()) return 0;
  if (const int gpus = machine.count_gpus(); gpus > 0) return gpus;
  throw UsageError("the accelerator is " + accelerator.name +
                   ", but no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass "
                   "--accelerator cpu");
}

// Where processes share a node, --devices counts the ranks of them all.
int ranks_beside_neighbours(int devices, int gpus, const Placement& placement) {
  const int most = std::max(std::min(placement.gpus, gpus), 1);
  if (devices <= 1) return devices == 1 ? 1 : most;
  const int each = devices / placement.local_count;
  if (each <= most && each * placement.local_count == devices) return each;
  throw UsageError(
      "--devices is " + std::to_string(devices) + ", but the scheduler started " +
      (placement.local_count == 1
           ? "one process on this node, to be "
           : std::to_string(placement.local_count) + " processes on this node, each of them ") +
      (most == 1 ? "one rank" : "up to " + count_of(most, "rank")) + "; leave --devices out");
}

// `devices` is zero if unset.
int ranks_of_this_process(int devices, const Choice* strategy, int gpus,
                          const Placement& placement) {
  if (placement.one_rank || placement.local_count > 1) {
    return ranks_beside_neighbours(devices, gpus, placement);
  }
  if (devices > 0) return devices;
  if (placement.process_count > 1) return std::max(gpus, 1);
  if (strategy == nullptr) return placement.is_task ? std::max(gpus, 1) : 1;
  if (strategy->manifest().one_rank) return 1;
  return gpus > 0 ? gpus : kDefaultCpuRanks;
}

void check_gpus_suffice(const Topology& topology, int gpus, const Selection& selection) {
  const Choice& accelerator = selection.accelerator();
  const Option* share = accelerator.manifest().find_option("share");
  if (share != nullptr && selection.layers().value(accelerator.scope, *share) == Value(true))
    return;
  // A scheduler may hide from each process the GPUs of its neighbours.
  const bool has_its_own = gpus == 1 || topology.placement.gpus > 0;
  const int wanted = has_its_own ? topology.ranks : topology.local_size();
  if (gpus == 0 || wanted <= gpus) return;
  throw UsageError(count_of(wanted, "rank") + " need a GPU each, but this node shows " +
                   count_of(gpus, "GPU") + "; lower --devices, or pass " +
                   (share == nullptr ? "" : "--" + accelerator.scope + ".share or ") +
                   "--accelerator cpu");
}

}  // namespace

Topology arrange_ranks(const Selection& selection, const Machine& machine,
                       const Placement& placement) {
  const int gpus = usable_gpus(selection.accelerator().manifest(), machine);
  const Choice* strategy = selection.find(Kind::kStrategy);
  Topology topology{placement,
                    ranks_of_this_process(selection.devices(), strategy, gpus, placement)};
  check_gpus_suffice(topology, gpus, selection);
  return topology;
}

}  // namespace dshost::host
