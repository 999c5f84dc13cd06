// Sends things elsewhere on a thread of its own, so that a slow or absent receiver neither stalls
// nor fails training. Needs no LibTorch.
#pragma once

#include <dshost/run.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <dshost/sdk/host.hpp>
#include <functional>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>

namespace dshost {

// Collective. Returns once `is_done` has said so on every rank. The ranks meet after each call, so
// none runs into --timeout; a call should return within the time that it is given.
inline void wait_together(const Host& host,
                          const std::function<bool(std::chrono::milliseconds)>& is_done) {
  const auto& run = host.service<dsh_run>(DSH_RUN);
  for (double busy = 1; busy > 0;) {
    busy = is_done(std::chrono::milliseconds(50)) ? 0 : 1;
    host.check(run.sum_over_ranks(&run, &busy, 1));
  }
}

class Courier {
 public:
  using Seconds = std::chrono::duration<double>;

  // Sends some of what is due, and returns whether that was all. If it throws, it is tried again.
  // It must own all that it uses: one that hangs is left behind.
  using Errand = std::function<bool(const std::stop_token&)>;

  // `receiver` names it in messages. After a delivery, work gathers for `gap`.
  Courier(Host host, std::string receiver, Errand errand, Seconds gap = {})
      : desk_(std::make_shared<Desk>(host, std::move(receiver), std::move(errand), gap)) {
    std::thread([desk = desk_] { desk->serve(); }).detach();
  }
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;

  ~Courier() {
    std::unique_lock lock(desk_->mutex);
    desk_->stop.request_stop();
    desk_->changed.notify_all();
    desk_->changed.wait_for(lock, std::chrono::seconds(2), [&] { return desk_->has_ended; });
  }

  // There is more to send.
  void wake() {
    const std::scoped_lock lock(desk_->mutex);
    if (!std::exchange(desk_->is_due, true)) desk_->changed.notify_all();
  }

  // Begins the last delivery, which ends after `limit` or a few failures in a row.
  void hurry(Seconds limit) {
    const std::scoped_lock lock(desk_->mutex);
    limit_ = limit;
    hurried_at_ = Clock::now();
    desk_->is_due = desk_->is_hurried = true;
    desk_->failures = 0;
    desk_->changed.notify_all();
  }

  // Waits up to `patience` for the last delivery, and returns whether it has ended.
  bool has_ended(Seconds patience) {
    std::unique_lock lock(desk_->mutex);
    const Seconds left = limit_ - (Clock::now() - hurried_at_);
    const auto settled = [&] { return desk_->is_idle() || desk_->failures >= kLastAttempts; };
    return desk_->changed.wait_for(lock, std::min(patience, left), settled) || left <= patience;
  }

  // Why something has not been delivered, or nothing if all has.
  [[nodiscard]] std::optional<std::string> shortfall() const {
    const std::scoped_lock lock(desk_->mutex);
    if (desk_->is_idle()) return std::nullopt;
    return desk_->failures > 0 ? desk_->cause : "the time to wait for it ran out";
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int kLastAttempts = 3;
  static constexpr Seconds kShortestPause{1};
  static constexpr Seconds kLongestPause{30};

  struct Desk {
    Desk(Host host, std::string receiver, Errand errand, Seconds gap)
        : host(host), receiver(std::move(receiver)), errand(std::move(errand)), gap(gap) {}

    [[nodiscard]] bool is_idle() const { return !is_due && !is_busy; }

    void serve() {
      std::unique_lock lock(mutex);
      for (;;) {
        changed.wait(lock, [&] { return is_due || stop.stop_requested(); });
        if (stop.stop_requested()) break;
        const Seconds pause = attempt(lock);
        changed.notify_all();
        const bool was_hurried = is_hurried;
        changed.wait_for(lock, was_hurried ? std::min(pause, kShortestPause) : pause,
                         [&] { return is_hurried != was_hurried || stop.stop_requested(); });
      }
      has_ended = true;
      changed.notify_all();
    }

    // Returns how long to pause. Messages are written unlocked, as stderr may block.
    Seconds attempt(std::unique_lock<std::mutex>& lock) {
      is_due = false;
      is_busy = true;
      const bool is_last = is_hurried;
      lock.unlock();
      bool was_all = false;
      std::optional<std::string> failure;
      try {
        was_all = errand(stop.get_token());
      } catch (const std::exception& error) {
        failure = error.what();
      }
      if (!stop.stop_requested()) report(failure, was_all, is_last);
      lock.lock();
      is_busy = false;
      is_due |= !was_all;
      failures = failure ? failures + 1 : 0;
      if (!failure) return was_all ? gap : Seconds{};
      cause = *failure;
      return std::min(kShortestPause * (1 << std::min(failures - 1, 8)), kLongestPause);
    }

    // One warning for each outage.
    void report(const std::optional<std::string>& failure, bool was_all, bool is_last) {
      if (failure && !is_last && !std::exchange(has_warned, true)) {
        host.warn(receiver + " is falling behind: " + *failure +
                  "; training goes on, and it will be tried again");
      } else if (failure) {
        host.debug(receiver + ": " + *failure);
      } else if (was_all && std::exchange(has_warned, false)) {
        host.info(receiver + " has caught up");
      }
    }

    const Host host;
    const std::string receiver;
    const Errand errand;
    const Seconds gap;
    std::stop_source stop;
    bool has_warned = false;  // the thread's own

    std::mutex mutex;  // guards the rest
    std::condition_variable changed;
    bool is_due = true;
    bool is_busy = false;
    bool is_hurried = false;
    bool has_ended = false;
    int failures = 0;  // in a row
    std::string cause;
  };

  std::shared_ptr<Desk> desk_;
  Seconds limit_{};
  Clock::time_point hurried_at_;
};

// Collective; ranks without a courier pass none. Makes its last delivery, within `limit`, and
// dismisses it. Returns its shortfall.
inline std::optional<std::string> deliver_last(const Host& host, std::optional<Courier>& courier,
                                               Courier::Seconds limit) {
  if (courier) courier->hurry(limit);
  wait_together(host, [&](auto patience) { return !courier || courier->has_ended(patience); });
  auto shortfall = courier ? courier->shortfall() : std::nullopt;
  courier.reset();
  return shortfall;
}

}  // namespace dshost
