#include "environment.hpp"

#include <algorithm>
#include <dshost/sdk/host.hpp>
#include <numeric>

#include "notation.hpp"

namespace slurm {
namespace {

using dshost::UsageError;

// From here up, ids stand for the batch script, salloc's shell and adopted ssh sessions.
constexpr uint32_t kFirstSpecialStep = 0xfffffff0;

[[noreturn]] void refuse(const std::string& fault) {
  throw UsageError(fault + "; leave SLURM's variables as it sets them, or pass --no-plugin slurm");
}

bool is_set(const Environment& environment, const char* name) {
  const char* text = environment(name);
  return text != nullptr && *text != '\0';
}

template <class Parse>
auto read(const Environment& environment, const char* name, const Parse& parse) {
  if (!is_set(environment, name)) refuse(std::string(name) + " is not set");
  try {
    return parse(environment(name));
  } catch (const std::invalid_argument& error) {
    refuse(std::string(name) + ": " + error.what());
  }
}

uint32_t number(const Environment& environment, const char* name) {
  return read(environment, name, parse_number);
}

uint32_t number_or(const Environment& environment, const char* name, uint32_t fallback) {
  return is_set(environment, name) ? number(environment, name) : fallback;
}

bool started_by_srun(const Environment& environment, int pid) {
  // The batch script has SLURM_PROCID and SLURM_NTASKS too, so those prove nothing.
  if (number_or(environment, "SLURM_STEP_ID", kFirstSpecialStep) >= kFirstSpecialStep) return false;
  // What is typed into `srun --pty bash` inherits a task's variables, but has no siblings.
  return !is_set(environment, "SLURM_PTY_PORT") ||
         number_or(environment, "SLURM_TASK_PID", 0) == static_cast<uint32_t>(pid);
}

}  // namespace

std::optional<Job> read_job(const Environment& environment) {
  if (!is_set(environment, "SLURM_JOB_ID")) return std::nullopt;
  Job job{.number = number(environment, "SLURM_JOB_ID"),
          .restarts = number_or(environment, "SLURM_RESTART_COUNT", 0),
          .allocated_nodes = number_or(environment, "SLURM_JOB_NUM_NODES", 1),
          .allocated_tasks = number_or(environment, "SLURM_NTASKS", 1),
          .cores_on_node = number_or(environment, "SLURM_CPUS_ON_NODE", 0)};
  job.id = is_set(environment, "SLURM_ARRAY_JOB_ID")
               ? std::to_string(number(environment, "SLURM_ARRAY_JOB_ID")) + "_" +
                     std::to_string(number(environment, "SLURM_ARRAY_TASK_ID"))
               : std::to_string(job.number);
  return job;
}

std::optional<Task> read_task(const Environment& environment, int pid) {
  if (!started_by_srun(environment, pid)) return std::nullopt;
  const auto nodes = read(environment, "SLURM_STEP_NODELIST", expand_node_list);
  const auto counts = read(environment, "SLURM_STEP_TASKS_PER_NODE", expand_task_counts);
  const uint32_t count = number(environment, "SLURM_STEP_NUM_TASKS");
  const uint32_t index = number(environment, "SLURM_PROCID");
  const uint32_t node = number(environment, "SLURM_NODEID");
  const uint32_t local_index = number(environment, "SLURM_LOCALID");
  const std::string layout = environment("SLURM_STEP_TASKS_PER_NODE");

  if (counts.size() != nodes.size() || node >= nodes.size() || index >= count ||
      local_index >= counts[node] || count > INT32_MAX ||
      std::accumulate(counts.begin(), counts.end(), uint64_t{0}) != count) {
    refuse("task " + std::to_string(index) + " of " + std::to_string(count) + " cannot be number " +
           std::to_string(local_index) + " on node " + std::to_string(node) + " of " +
           std::to_string(nodes.size()) + " with " + layout + " tasks a node");
  }
  if (index == 0 && node != 0) {
    throw UsageError("the other tasks look for task 0 on " + nodes.front() + ", but it is on " +
                     nodes[node] + "; use srun --distribution=block");
  }
  const uint32_t share = number_or(environment, "SLURM_CPUS_ON_NODE", 0) / counts[node];
  return Task{.count = static_cast<int32_t>(count),
              .index = static_cast<int32_t>(index),
              .local_count = static_cast<int32_t>(counts[node]),
              .local_index = static_cast<int32_t>(local_index),
              .cores = static_cast<int32_t>(number_or(environment, "SLURM_CPUS_PER_TASK", share)),
              .one_rank = count > nodes.size(),
              .first_node = nodes.front(),
              .step = number(environment, "SLURM_STEP_ID")};
}

int32_t derive_port(uint32_t job, uint32_t step) {
  constexpr uint64_t kFirstPort = 15000;
  constexpr uint64_t kPorts = 10007;  // a prime, so that this many jobs in a row all differ
  constexpr uint64_t kStepsAJob = 64;
  return static_cast<int32_t>(kFirstPort + (job * kStepsAJob + step) % kPorts);
}

}  // namespace slurm
