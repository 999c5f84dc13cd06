// Where a live run stands and how fast it goes. The launcher writes this into the lock's file with
// each renewal, where `dshost status` finds it, and where it stays if the launcher is killed.
#pragma once

#include <chrono>
#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "core/job/rank_status.hpp"

namespace dshost::host {

struct Pulse {
  double time = 0;  // Unix time, by the clock of the run's node
  bool began = false;
  std::string activity;
  int64_t step = 0;
  int64_t epoch = 0;
  int64_t planned_steps = 0;    // 0 if unknown
  double steps_per_second = 0;  // likewise. Validations and saves count as time
  double samples_per_second = 0;
  double seconds_since_step = 0;

  // Without a line break.
  [[nodiscard]] std::string line() const;
  static std::optional<Pulse> parse(std::string_view line);
};

inline double unix_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

class PulseMeter {
 public:
  using Clock = std::chrono::steady_clock;

  // Call it several times a second.
  void look(const RankStatus& rank, Clock::time_point now);
  [[nodiscard]] Pulse read(const RankStatus& rank, Clock::time_point now) const;

 private:
  struct Sighting {
    Clock::time_point time;
    int64_t step;
    int64_t samples;
  };

  std::optional<Sighting> latest_;  // the first look at the present step
  std::deque<Sighting> recent_;     // without the step that the run began at, which warms up
};

}  // namespace dshost::host
