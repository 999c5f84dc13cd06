// How one rank's requests reach the others. A signal, or the end of --max-time, is such a request.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <optional>

#include "core/run/ranks.hpp"
#include "core/run/requests.hpp"

namespace dshost {

class RequestExchange {
 public:
  RequestExchange(Requests& requests, const Ranks& ranks, const std::atomic<int32_t>& stop_signal,
                  std::optional<double> max_time)
      : requests_(&requests), ranks_(&ranks), stop_signal_(&stop_signal) {
    constexpr double kCentury = 3.2e9;
    if (max_time) deadline_ns_ = monotonic_ns() + std::llround(std::min(*max_time, kCentury) * 1e9);
  }

  // --max-time counts only from here, or a long validation could keep a run from ever moving on.
  void count_a_step() { has_stepped_ = true; }

  // This rank's requests, which are to travel with a step's gradients. A lone rank sends none: they
  // are agreed at once.
  uint32_t take_to_send() {
    watch_for_stop();
    const uint32_t own = requests_->take_proposed();
    if (ranks_->size() > 1) return own;
    requests_->agree(own);
    return 0;
  }

  // Collective. Finds out now, without waiting for the next step, whether the run must suspend.
  bool agree_on_suspending() {
    watch_for_stop();
    if (ranks_->any((requests_->proposed() & DSH_REQUEST_SUSPEND) != 0)) {
      requests_->agree(DSH_REQUEST_SUSPEND);
    }
    return requests_->is_agreed(DSH_REQUEST_SUSPEND);
  }

 private:
  void watch_for_stop() {
    if (*stop_signal_ != 0 || (has_stepped_ && deadline_ns_ && monotonic_ns() >= *deadline_ns_)) {
      requests_->propose(DSH_REQUEST_SUSPEND);
    }
  }

  Requests* requests_;
  const Ranks* ranks_;
  const std::atomic<int32_t>* stop_signal_;
  std::optional<int64_t> deadline_ns_;
  bool has_stepped_ = false;
};

}  // namespace dshost
