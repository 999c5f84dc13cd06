// One of the model's optimizers: its plugin, its schedule, and the state of this rank's slices.
#pragma once

#include <dshost/optimizer.h>
#include <dshost/schedule.h>

#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "core/loop/network.hpp"
#include "core/loop/slice_state.hpp"

namespace dshost {

class Optimizer {
 public:
  Optimizer(Context& context, const Network& network, size_t index);

  [[nodiscard]] const Objectives::Optimizer& identity() const { return *identity_; }

  // Fixes the schedule's length, unless a checkpoint has. Zero stands for unknown.
  void plan(int64_t steps, int64_t epochs);

  // Applies the gradients that the strategy holds, unless `skip` is defined and 1.
  void update(const at::Tensor& skip);
  // The last update turned out to be skipped.
  void take_back();
  // The last update's rate, and that of each group with a scale of its own.
  void report_rates(Row& row) const;

  [[nodiscard]] bool obeys_skip() const { return rule_->obeys_skip != 0; }

  // Adds copies of the state that this rank must write.
  void save(const SliceWriter& target) const;
  void load(const SliceReader& source);

 private:
  struct Member {
    const Weight* weight;
    double rate_scale;
    std::vector<at::Tensor> slots;
    int64_t updates = 0;  // fewer than the optimizer's, if some steps did not use the weight

    // Members that agree in this are updated in one call.
    [[nodiscard]] auto group() const {
      return std::tuple(rate_scale, weight->is(DSH_WEIGHT_NO_DECAY), updates);
    }
  };

  [[nodiscard]] double rate_at(int64_t done, int64_t total) const;
  void update_alike(std::span<Member* const> members, const at::Tensor& skip);

  Context* context_;
  const Objectives::Optimizer* identity_;
  std::string schedule_scope_;
  Interface<dsh_optimizer> rule_;
  Interface<dsh_schedule> schedule_;
  double base_rate_;
  bool by_epoch_;
  std::vector<std::string> slot_names_;
  std::vector<Member> members_;
  ScheduleState* schedule_state_ = nullptr;  // from `plan` on
  double last_rate_ = 0;
  std::map<std::string, double> rate_scales_;  // by the metric's name
  std::vector<Member*> last_updated_;
  std::vector<dsh_tensor*> handles_;  // kept for its memory
};

}  // namespace dshost
