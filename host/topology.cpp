#include "host/topology.hpp"

#include "host/error.hpp"

namespace dshost::host {
namespace {

constexpr int kDefaultCpuRanks = 2;

// Zero if the run is not on GPUs.
int usable_gpus(const Selection& selection, const Machine& machine) {
  if (selection.accelerator().manifest().name != "cuda") return 0;
  const int gpus = machine.count_gpus();
  if (gpus == 0) {
    throw UsageError(
        "the accelerator is cuda, but no GPU is visible; check nvidia-smi and "
        "CUDA_VISIBLE_DEVICES, or pass --accelerator cpu");
  }
  return gpus;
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

bool ranks_share_gpus(const Selection& selection, const Layers& layers) {
  const Choice& accelerator = selection.accelerator();
  const Option* share = accelerator.manifest().find_option("share");
  return share != nullptr && layers.value(accelerator.scope, *share) == Value(true);
}

void check_gpus_suffice(const Topology& topology, int gpus) {
  // A scheduler may hide from each process the GPUs of its neighbours.
  const bool has_its_own = gpus == 1 || topology.placement.gpus > 0;
  const int wanted = has_its_own ? topology.ranks : topology.local_size();
  if (gpus == 0 || wanted <= gpus) return;
  throw UsageError(count_of(wanted, "rank") + " need a GPU each, but this node shows " +
                   count_of(gpus, "GPU") +
                   "; lower --devices, or pass --cuda.share or --accelerator cpu");
}

}  // namespace

Topology arrange_ranks(Selection& selection, const Layers& layers, const Registry& registry,
                       const Machine& machine, const Placement& placement) {
  const Value value = layers.value("", *registry.core()->manifest.find_option("devices"));
  int devices = is_set(value) ? static_cast<int>(std::get<int64_t>(value)) : 0;
  const size_t devices_level = devices > 0 ? layers.find("", "devices")->level : 0;

  // Where a one-rank strategy and --devices disagree, the higher layer has its way.
  const Choice* strategy = selection.find(Kind::kStrategy);
  const bool one_rank = strategy != nullptr && strategy->manifest().one_rank;
  if (one_rank && strategy->level > devices_level) devices = 0;
  if (one_rank && devices > 1 && strategy->level < devices_level) {
    selection.retire(strategy->file, devices_level - 1);
    strategy = nullptr;
  }

  const int gpus = usable_gpus(selection, machine);
  Topology topology{placement, ranks_of_this_process(devices, strategy, gpus, placement)};
  if (!ranks_share_gpus(selection, layers)) check_gpus_suffice(topology, gpus);
  if (strategy == nullptr) {
    selection.use_strategy(topology.world_size() > 1 ? "ddp" : "single", registry);
  } else if (one_rank && topology.world_size() > 1) {
    throw UsageError("the strategy " + quote(strategy->manifest().name) +
                     " runs one rank, but this job has " + std::to_string(topology.world_size()) +
                     "; use --plugin ddp, or one rank");
  }
  return topology;
}

}  // namespace dshost::host
