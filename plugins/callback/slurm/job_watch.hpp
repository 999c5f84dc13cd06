// Asks about the job now and then, on a thread of its own: the controller may not have answered at
// the start, and a time limit can change.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "controller.hpp"

namespace slurm {

class JobWatch {
 public:
  using Query = std::function<JobStatus(const std::stop_token&)>;

  // The pause doubles after each failure, up to `usual_pause`, which also follows each answer.
  JobWatch(Query query, std::chrono::milliseconds first_pause,
           std::chrono::milliseconds usual_pause);

  // The latest answer, if there has been one since the last call. Cheap enough for every step.
  std::optional<JobStatus> take_news();

 private:
  void keep_asking(const std::stop_token& stop, std::chrono::milliseconds pause);

  Query query_;
  std::chrono::milliseconds usual_pause_;
  std::mutex mutex_;
  JobStatus latest_;
  std::atomic<bool> has_news_ = false;
  std::jthread thread_;
};

}  // namespace slurm
