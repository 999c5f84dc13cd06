#include "job_watch.hpp"

#include <algorithm>
#include <condition_variable>

namespace slurm {

JobWatch::JobWatch(Query query, std::chrono::milliseconds first_pause,
                   std::chrono::milliseconds usual_pause)
    : query_(std::move(query)),
      usual_pause_(usual_pause),
      thread_(
          [this, first_pause](const std::stop_token& stop) { keep_asking(stop, first_pause); }) {}

std::optional<JobStatus> JobWatch::take_news() {
  if (!has_news_) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  has_news_ = false;
  return latest_;
}

void JobWatch::keep_asking(const std::stop_token& stop, std::chrono::milliseconds pause) {
  std::mutex asleep;
  std::unique_lock sleeper(asleep);
  std::condition_variable_any alarm;
  while (!alarm.wait_for(sleeper, stop, pause, [&] { return stop.stop_requested(); })) {
    try {
      JobStatus status = query_(stop);
      const std::scoped_lock lock(mutex_);
      latest_ = std::move(status);
      has_news_ = true;
      pause = usual_pause_;
    } catch (const std::exception&) {
      pause = std::min(pause * 2, usual_pause_);
    }
  }
}

}  // namespace slurm
