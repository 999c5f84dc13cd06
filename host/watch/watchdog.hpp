// Tells a frozen rank from a slow one, where no other rank waits for it.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "core/job/rank_status.hpp"
#include "host/watch/effort.hpp"

namespace dshost::host {

// Where a rank is. One whose position changes is moving.
struct Position {
  Activity activity = Activity::kStarting;
  int32_t plugin = RankStatus::kNoPlugin;
  int64_t step = 0;
  int64_t samples = 0;
  int64_t meetings = 0;

  bool operator==(const Position&) const = default;
};

class Watchdog {
 public:
  using Seconds = std::chrono::duration<double>;

  // How many times the timeout a rank gets where a long wait may be in order.
  static constexpr int kLeniency = 10;

  Watchdog(Seconds timeout, std::function<Effort()> measure)
      : timeout_(timeout), measure_(std::move(measure)) {}

  // `elapsed` is the time since the last look.
  void look(const Position& position, Seconds elapsed);

  Seconds standstill() const { return standstill_; }
  bool is_frozen() const;

 private:
  void move_to(const Position& position);

  Seconds timeout_;
  std::function<Effort()> measure_;
  Position position_;
  Seconds standstill_{};
  Seconds idleness_{};             // the part of the standstill since it last did any work
  std::optional<Effort> effort_;   // at that time
  bool has_slept_ = false;         // since that time
  bool has_been_held_ = false;     // during this standstill
  bool has_stepped_ = false;       // in this process
  Seconds longest_computation_{};  // of the standstills within a step that have ended
};

}  // namespace dshost::host
