#include "core/step/training_metrics.hpp"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstring>

#include "core/run/tensors.hpp"

namespace dshost {
namespace {

bool may_log_late(const Instance& instance) {
  return (listens_to(instance, DSH_EVENT_AFTER_BACKWARD) ||
          listens_to(instance, DSH_EVENT_BEFORE_UPDATE) ||
          listens_to(instance, DSH_EVENT_STEP_END)) &&
         (promises_of(instance) & DSH_PROMISE_NO_STEP_METRICS) == 0;
}

}  // namespace

// On a GPU, reading the meters would empty its queue in the middle of the step.
TrainingMetrics::TrainingMetrics(const Ranks& ranks, const Events& events, const Plugins& plugins,
                                 Meters& meters, bool may_send_early)
    : ranks_(&ranks),
      events_(&events),
      meters_(&meters),
      group_(ranks.host()),
      can_send_early_(may_send_early && ranks.size() > 1 && ranks.device().is_cpu() &&
                      !ranks.any(std::ranges::any_of(plugins.all(), may_log_late))) {}

void TrainingMetrics::send_early(const Meters& of_this_step) {
  Meters meters = *meters_;
  meters.add(of_this_step);
  const std::string bytes = meters.to_bytes();
  const Header header{.length = std::ssize(bytes), .logs_late = logs_late_ ? 1 : 0};

  mine_ = at::zeros({int64_t{sizeof header} + capacity_}, at::kByte);
  std::byte* place = bytes_of(mine_).data();
  std::memcpy(place, &header, sizeof header);
  std::memcpy(place + sizeof header, bytes.data(), std::min(header.length, capacity_));
  all_ = mine_.new_empty({group_.size() * mine_.numel()});
  work_ = group_.all_gather(all_, mine_);

  is_sending_ = true;
  totals_.clear();
  std::swap(sent_, *meters_);
}

void TrainingMetrics::cancel() {
  if (!is_sending_) return;
  work_.wait();
  stop_sending();
}

void TrainingMetrics::add_step(const Meters& of_step, std::span<const double> pending) {
  own().add(of_step, pending);
}

void TrainingMetrics::add_total(std::string_view name, double sum, double weight) {
  if (ranks_->leads()) own().add(name, sum, weight);
  if (is_sending_) totals_.add(name, sum, weight);
}

Row TrainingMetrics::take_row() {
  if (is_sending_) {
    const std::optional<Row> row = receive();
    if (row) sent_.clear();
    stop_sending();
    if (row) return *row;
  }
  return meters_->take_means(*ranks_);
}

// Every rank sees the same headers, so all of them return a row or none does.
std::optional<Row> TrainingMetrics::receive() {
  const ActivityScope scope = events_->during(Activity::kWaitingForRanks);
  work_.wait();
  Meters all;
  int64_t longest = 0;
  for (int32_t rank = 0; rank < group_.size(); ++rank) {
    const std::string_view sent = text_of(all_).substr(rank * mine_.numel(), mine_.numel());
    Header header{};
    std::memcpy(&header, sent.data(), sizeof header);
    can_send_early_ &= header.logs_late == 0;
    longest = std::max(longest, header.length);
    if (header.length <= capacity_) all.add_bytes(sent.substr(sizeof header, header.length));
    if (rank == 0) all.add(totals_);
  }
  constexpr int64_t kSpareBytes = 256;
  const bool fits = capacity_ > 0 && longest <= capacity_;
  if (!fits) capacity_ = 2 * longest + kSpareBytes;
  return fits && can_send_early_ ? std::optional(all.means()) : std::nullopt;
}

void TrainingMetrics::stop_sending() {
  is_sending_ = false;
  logs_late_ |= !meters_->empty();
  sent_.add(*meters_);
  std::swap(sent_, *meters_);
  sent_.clear();
}

}  // namespace dshost
