// Tells listeners what happens, and the launcher what this rank is doing.
#pragma once

#include <dshost/callback.h>

#include <array>
#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "core/run/plugins.hpp"

namespace dshost {

bool listens_to(const Instance& plugin, int32_t event);
// Its DSH_PROMISE_* bits.
uint64_t promises_of(const Instance& plugin);

// An activity inside another. An exception leaves it in place, for the report of the failure.
class ActivityScope {
 public:
  ActivityScope(RankStatus& status, Activity activity)
      : status_(&status), outer_(status.activity.load(std::memory_order_relaxed)) {
    status.activity.store(activity, std::memory_order_relaxed);
  }
  ActivityScope(const ActivityScope&) = delete;
  ActivityScope& operator=(const ActivityScope&) = delete;
  ~ActivityScope() {
    if (std::uncaught_exceptions() == 0) status_->activity.store(outer_, std::memory_order_relaxed);
  }

 private:
  RankStatus* status_;
  Activity outer_;
};

// A part of the core that acts around the listeners of each event.
class EventObserver {
 public:
  virtual ~EventObserver() = default;
  virtual void before(const dsh_event& event) = 0;
  virtual void after(const dsh_event& event) = 0;
};

class Events {
 public:
  explicit Events(RankStatus& status) : status_(&status) {}

  void subscribe(const Instance& instance);
  void set_observer(EventObserver& observer) { observer_ = &observer; }
  void set_device_wait(std::function<void()> wait) { wait_for_device_ = std::move(wait); }

  [[nodiscard]] bool wanted(int32_t type) const { return !listeners_.at(type).empty(); }

  // To every listener, or to `only` if it listens.
  void emit(dsh_event event, const Instance* only = nullptr);

  // The instance that is handling an event now.
  [[nodiscard]] const Instance& listener() const { return *listener_; }

  // Ends the loop's current activity, as a span, and begins the next.
  void enter(Activity activity);

  // For a while, without a span of its own.
  [[nodiscard]] ActivityScope during(Activity activity) const { return {*status_, activity}; }
  [[nodiscard]] Activity activity() const { return status_->activity; }

  void report_failure(const std::string& message) noexcept;

 private:
  RankStatus* status_;
  std::array<std::vector<Interface<dsh_callback>>, DSH_EVENT_PUBLISH + 1> listeners_;
  const Instance* listener_ = nullptr;
  EventObserver* observer_ = nullptr;
  std::function<void()> wait_for_device_;
  const char* span_ = nullptr;
  int64_t span_start_ns_ = 0;
};

}  // namespace dshost
