// The two things that this plugin asks of SLURM's controller. Both throw if they fail.
#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace slurm {

struct JobStatus {
  std::string state;  // RUNNING, COMPLETING, ...
  bool is_batch = false;
  bool allows_requeue = false;
  // Lengths, not dates, so that neither time zones nor the nodes' clocks matter.
  std::optional<std::chrono::seconds> time_limit;
  std::optional<std::chrono::seconds> time_left;

  bool is_running() const {
    return state == "RUNNING" || state == "SIGNALING" || state == "RESIZING";
  }
};

JobStatus query_job(const std::string& id);
void requeue_job(const std::string& id);

}  // namespace slurm
