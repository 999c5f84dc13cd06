// What SLURM's environment variables say about this process. Bad ones throw dshost::UsageError.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace slurm {

// Like getenv.
using Environment = std::function<const char*(const char*)>;

struct Job {
  // As squeue shows it: "123", or "120_3" in an array. An array's last element has the number of
  // the whole array as its own, so only this form is safe to hand to scontrol.
  std::string id;
  uint32_t number = 0;
  uint32_t restarts = 0;
  uint32_t allocated_nodes = 1;
  uint32_t allocated_tasks = 1;
  uint32_t cores_on_node = 0;  // 0 if unknown
};

// This process among those that one srun started.
struct Task {
  int32_t count = 1;
  int32_t index = 0;
  int32_t local_count = 1;
  int32_t local_index = 0;
  int32_t cores = 0;      // 0 if unknown
  bool one_rank = false;  // because some node has several tasks
  std::string first_node;
  uint32_t step = 0;
};

// Nothing outside a job.
std::optional<Job> read_job(const Environment& environment);

// Nothing if srun did not start this process, whose id is `pid`.
std::optional<Task> read_task(const Environment& environment, int pid);

// Below the ephemeral range, and different for steps that are likely to share a node.
int32_t derive_port(uint32_t job, uint32_t step);

}  // namespace slurm
