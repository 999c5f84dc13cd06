#include "core/run/events.hpp"

#include <utility>

namespace dshost {
namespace {

const char* span_of(Activity activity) {
  switch (activity) {
    case Activity::kLoadingBatch:
      return "data";
    case Activity::kForward:
      return "forward";
    case Activity::kBackward:
      return "backward";
    case Activity::kWaitingForRanks:
      return "wait";
    case Activity::kUpdating:
      return "update";
    case Activity::kEvaluating:
      return "validation";
    case Activity::kSaving:
      return "checkpoint";
    default:
      return nullptr;
  }
}

}  // namespace

bool listens_to(const Instance& plugin, int32_t event) {
  const auto callback = find_interface<dsh_callback>(plugin, DSH_CALLBACK);
  return callback && (callback->ask(&dsh_callback::subscriptions) & DSH_EVENT_BIT(event)) != 0;
}

uint64_t promises_of(const Instance& plugin) {
  const auto callback = find_interface<dsh_callback>(plugin, DSH_CALLBACK);
  return callback && (*callback)->promises != nullptr ? callback->ask(&dsh_callback::promises) : 0;
}

void Events::subscribe(const Instance& instance) {
  const auto callback = find_interface<dsh_callback>(instance, DSH_CALLBACK);
  if (!callback) return;
  const uint64_t wanted = callback->ask(&dsh_callback::subscriptions);
  for (size_t type = 0; type < listeners_.size(); ++type) {
    if ((wanted & DSH_EVENT_BIT(type)) != 0) listeners_[type].push_back(*callback);
  }
}

void Events::emit(dsh_event event, const Instance* only) {
  event.size = DSH_EVENT_SIZE;
  if (observer_ != nullptr) observer_->before(event);
  for (const auto& callback : listeners_.at(event.type)) {
    if (only != nullptr && only != &callback.instance()) continue;
    const ActivityScope scope(*status_, Activity::kHandlingEvent);
    listener_ = &callback.instance();
    callback.call(&dsh_callback::on_event, &event);
  }
  if (observer_ != nullptr) observer_->after(event);
}

void Events::enter(Activity activity) {
  if (wanted(DSH_EVENT_SPAN)) {
    if (wait_for_device_) wait_for_device_();
    if (const char* ended = std::exchange(span_, span_of(activity))) {
      emit({.type = DSH_EVENT_SPAN,
            .text = ended,
            .start_ns = span_start_ns_,
            .end_ns = monotonic_ns()});
    }
    span_start_ns_ = monotonic_ns();
  }
  status_->activity.store(activity, std::memory_order_relaxed);
}

void Events::report_failure(const std::string& message) noexcept {
  const dsh_event event{.size = DSH_EVENT_SIZE, .type = DSH_EVENT_FAILURE, .text = message.c_str()};
  try {
    if (observer_ != nullptr) observer_->before(event);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first failure is the cause
  }
  for (const auto& callback : listeners_[DSH_EVENT_FAILURE]) {
    if (callback->on_event == nullptr) continue;
    const Instance& instance = callback.instance();
    dsh_error* error = callback->on_event(instance.self, &event);
    if (error != nullptr) instance.host.table().free_error(error);
  }
}

}  // namespace dshost
