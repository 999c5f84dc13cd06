// Brings the ranks' metrics together for a training row while backward runs, so that the row costs
// no round of its own. Where that cannot give the very same row, it gathers them afterwards.
#pragma once

#include <dshost/sdk/group.hpp>
#include <optional>
#include <string_view>

#include "core/loop/context.hpp"

namespace dshost {

class RowExchange {
 public:
  // Collective.
  RowExchange(Context& context, bool allowed);

  [[nodiscard]] bool can_start() const { return can_start_; }

  // Collective. Sends the training meters as they will be if this step's are added to them.
  void start(const Meters& of_this_step);
  // What rank 0 has added to its meters since, which every rank knows.
  void add_for_leader(std::string_view name, double sum, double weight);
  // The step made no row after all.
  void cancel();

  // Collective. Empties the training meters into a row of means.
  Row take();

 private:
  struct Header {
    int64_t length;
    int64_t logs_late;
  };

  std::optional<Row> receive();
  void keep_late_metrics();

  Context* context_;
  Group group_;
  bool can_start_;
  bool started_ = false;
  // The first row never fits, so it shows whether a plugin logs late without listening to anything.
  int64_t capacity_ = 0;
  at::Tensor mine_;
  at::Tensor all_;
  Group::Work work_;
  Meters for_leader_;
  Meters late_;  // what plugins have logged since the start
  bool logs_late_ = false;
};

}  // namespace dshost
