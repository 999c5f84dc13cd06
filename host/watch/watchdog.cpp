#include "host/watch/watchdog.hpp"

#include <utility>

namespace dshost::host {
namespace {

// Threads that only poll stay below these within one timeout.
constexpr double kLeastShareOfProcessor = 0.01;
constexpr int64_t kLeastBytes = 1 << 20;

// A longer gap means that the launcher was suspended, and its ranks with it.
constexpr Watchdog::Seconds kLongestLook{1};

bool is_computation(Activity activity) {
  return activity == Activity::kForward || activity == Activity::kBackward ||
         activity == Activity::kUpdating;
}

// The rest open, restore or save something, and may wait for a tape or an upload without a sign.
bool is_routine(Activity activity) {
  return is_computation(activity) || activity == Activity::kLoadingBatch ||
         activity == Activity::kEvaluating || activity == Activity::kHandlingEvent;
}

}  // namespace

void Watchdog::look(const Position& position, Seconds elapsed) {
  if (position != position_) return move_to(position);
  elapsed = std::min(elapsed, kLongestLook);
  standstill_ += elapsed;
  idleness_ += elapsed;
  if (standstill_ < timeout_ / 4) return;  // a rank that moves costs no reading of /proc

  const Effort now = measure_();
  if (!effort_) effort_ = now;
  if (now.is_held || now.bytes - effort_->bytes >= kLeastBytes ||
      now.processor_time - effort_->processor_time >= timeout_ * kLeastShareOfProcessor) {
    effort_ = now;
    idleness_ = {};
    has_slept_ = false;
  }
  has_been_held_ |= now.is_held;
  has_slept_ |= now.sleeps;
}

void Watchdog::move_to(const Position& position) {
  if (is_computation(position_.activity)) {
    longest_computation_ = std::max(longest_computation_, standstill_);
  }
  // A resume changes the count too, before any step.
  has_stepped_ |= position.samples != position_.samples && is_computation(position_.activity);
  position_ = position;
  standstill_ = idleness_ = {};
  effort_.reset();
  has_slept_ = has_been_held_ = false;
}

bool Watchdog::is_frozen() const {
  const bool may_wait = has_slept_ || !is_routine(position_.activity);
  if (idleness_ > timeout_ * (may_wait ? kLeniency : 1)) return true;
  // A wait for a hung GPU keeps a core busy, as an endless loop does. Only the earlier steps tell
  // either from work, and the first may have to compile.
  return has_stepped_ && !has_been_held_ && is_computation(position_.activity) &&
         standstill_ > std::max(timeout_, longest_computation_) * kLeniency;
}

}  // namespace dshost::host
