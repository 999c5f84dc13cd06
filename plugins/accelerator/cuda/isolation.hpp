// Ranks that a cgroup or a container keeps from each other's GPUs, as `srun --gpus-per-task` may.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string>

namespace gpu {

// Whatever CUDA_VISIBLE_DEVICES says, which does not stand in NCCL's way.
inline int count_accessible_gpus(const std::filesystem::path& devices) {
  constexpr int kMostGpus = 255;  // the driver's last minor number is nvidiactl
  int count = 0;
  for (int minor = 0; minor < kMostGpus; ++minor) {
    const std::filesystem::path file = devices / ("nvidia" + std::to_string(minor));
    if (::access(file.c_str(), R_OK | W_OK) == 0) ++count;
  }
  return count;
}

// NCCL would try to map a neighbour's GPU memory, and fail with "invalid device ordinal". Returns
// whether this call has told it not to.
inline bool route_around_isolation(int local_ranks, const std::filesystem::path& devices = "/dev") {
  const int accessible = count_accessible_gpus(devices);
  // With none, as under WSL, the files tell nothing.
  if (accessible == 0 || accessible >= local_ranks) return false;
  if (std::getenv("NCCL_P2P_DISABLE") != nullptr) return false;
  ::setenv("NCCL_P2P_DISABLE", "1", /*overwrite=*/0);
  ::setenv("NCCL_NVLS_ENABLE", "0", /*overwrite=*/0);
  return true;
}

}  // namespace gpu
