// What this plugin asks of SLURM's controller. All of it throws as `run_tool` does.
#pragma once

#include <chrono>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "environment.hpp"

namespace slurm {

struct JobStatus {
  std::string state;  // RUNNING, COMPLETING, ...
  bool is_batch = false;
  bool allows_requeue = false;
  bool is_preempted = false;  // it goes on running through its grace time
  bool is_in_array = false;
  // Lengths, not dates, so that neither time zones nor the nodes' clocks matter.
  std::optional<std::chrono::seconds> time_limit;
  std::optional<std::chrono::seconds> time_left;
  std::chrono::steady_clock::time_point asked_at;

  bool is_running() const {
    return state == "RUNNING" || state == "SIGNALING" || state == "RESIZING";
  }
};

// What to wait before each further try.
using Pauses = std::vector<std::chrono::milliseconds>;

JobStatus query_job(const Job& job, const std::stop_token& stop = {});

// The job's id as squeue shows it: "123", or "120_3" in an array.
std::string query_name(const Job& job, const Pauses& pauses);

enum class Requeue { kDone, kNotDue, kAlreadyEnding };

// Requeues a job that is still running, if that is wanted or SLURM is preempting it.
Requeue requeue_if_due(const Job& job, bool is_wanted, const Pauses& pauses);

}  // namespace slurm
