// One of the model's optimizers: its plugin, its schedule, and the state of this rank's slices.
#pragma once

#include <dshost/optimizer.h>
#include <dshost/schedule.h>

#include <span>
#include <string>
#include <vector>

#include "core/model/model_weights.hpp"
#include "core/run/loop_state.hpp"

namespace dshost {

class Optimizer {
 public:
  // Scalars on the device, as in dsh_update. Each may be undefined.
  struct Factors {
    at::Tensor skip;
    at::Tensor correction;
    at::Tensor clip;
  };
  // The slices that had a gradient.
  using Used = std::vector<size_t>;

  // A slice that it updates.
  struct Member {
    const Weight* weight;
    double rate_scale;
    std::vector<at::Tensor> slots;
    int64_t updates = 0;  // fewer than the optimizer's, if some steps did not use the weight
    at::Tensor device_rate;
    at::Tensor device_number;
  };

  Optimizer(const Plugins& plugins, const ModelWeights& weights, size_t index, LoopState& state);

  [[nodiscard]] int32_t pass() const { return config_->pass; }

  // Fixes the schedule's length. Zero stands for unknown. Skipped steps shorten a run too, so a
  // checkpoint's length stands unless the settings that led to it have changed. Returns what the
  // user should hear of that, if anything.
  std::string plan(int64_t steps, int64_t epochs, bool length_may_differ);

  // Its dials are each slice's rate and update number, on the device. It sets them before each
  // update, unless it has been given dials to use: whoever gave them then has it set their values.
  [[nodiscard]] size_t dial_count() const { return 2 * members_.size(); }
  void use_dials(const at::Tensor& dials);
  // For the next update, which comes after the one of `uncounted`, if that is not null.
  void set_dials(std::span<float> dials, const Used* uncounted) const;

  // Queues an update by the gradients that the strategy holds.
  Used update(const Factors& factors);
  // An update has turned out to be made. Its rate, and that of each group with a scale of its own,
  // go into the row.
  void count(const Used& used, Row& row);

  [[nodiscard]] const Instance& plugin() const { return rule_.instance(); }
  [[nodiscard]] bool obeys_skip() const { return rule_->obeys_skip != 0; }
  [[nodiscard]] bool fuses() const { return rule_->fuses != 0 && !is_offloaded(); }
  [[nodiscard]] bool is_offloaded() const { return is_offloaded_; }

  [[nodiscard]] const std::vector<std::string>& slot_names() const { return slot_names_; }
  [[nodiscard]] std::vector<Member>& members() { return members_; }

 private:
  [[nodiscard]] double rate_at(int64_t done, int64_t total) const;
  [[nodiscard]] double next_rate(int64_t uncounted_updates = 0) const;
  void attach(const at::Tensor& dials);
  void set_own_dials() const;
  void update_alike(std::span<const size_t> indices, double rate, const Factors& factors);

  const OptimizerConfig* config_;
  LoopState* state_;
  Interface<dsh_optimizer> rule_;
  Interface<dsh_schedule> schedule_;
  std::vector<std::string> slot_names_;
  std::vector<Member> members_;
  ScheduleState* schedule_state_ = nullptr;  // from `plan` on
  at::Device device_;                        // of the slices
  bool is_offloaded_ = false;
  at::Tensor own_dials_;                       // undefined if it was given others
  std::map<std::string, double> rate_scales_;  // by the metric's name
  std::vector<dsh_tensor*> handles_;           // kept for its memory
};

}  // namespace dshost
