// The metrics of the steps since the last training row.
//
// The ranks' metrics for a row are exchanged while backward runs, so that the row costs no round of
// its own. Where that cannot give the very same row, they are gathered afterwards.
#pragma once

#include <dshost/sdk/group.hpp>
#include <optional>
#include <span>
#include <string_view>

#include "core/run/events.hpp"
#include "core/run/meters.hpp"

namespace dshost {

class TrainingMetrics {
 public:
  // Collective. Plugins log into `meters` too.
  TrainingMetrics(const Ranks& ranks, const Events& events, const Plugins& plugins, Meters& meters,
                  bool may_send_early);

  [[nodiscard]] bool can_send_early() const { return can_send_early_; }

  // Collective. Sends the meters as they will be if this step's are added to them.
  void send_early(const Meters& of_this_step);
  // The step made no row after all.
  void cancel();

  // `pending` are the values of the step's amounts that lay on the device.
  void add_step(const Meters& of_step, std::span<const double> pending);
  // What every rank knows already, as a sum over all of them.
  void add_total(std::string_view name, double sum, double weight);

  // Collective. Empties the meters into a row of means.
  Row take_row();

 private:
  struct Header {
    int64_t length;
    int64_t logs_late;
  };

  [[nodiscard]] Meters& own() { return is_sending_ ? sent_ : *meters_; }
  std::optional<Row> receive();
  void stop_sending();

  const Ranks* ranks_;
  const Events* events_;
  Meters* meters_;  // while a row is being sent, only what plugins have logged since
  Group group_;
  bool can_send_early_;
  bool is_sending_ = false;
  // The first row never fits, so it shows whether a plugin logs late without listening to anything.
  int64_t capacity_ = 0;
  at::Tensor mine_;
  at::Tensor all_;
  Group::Work work_;
  Meters sent_;
  Meters totals_;
  bool logs_late_ = false;
};

}  // namespace dshost
