// One of the model's optimizers: its plugin, its schedule, and the state of this rank's slices.
#pragma once

#include <dshost/optimizer.h>
#include <dshost/schedule.h>

#include <span>
#include <string>
#include <vector>

#include "core/loop/network.hpp"
#include "core/loop/slice_state.hpp"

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

  Optimizer(Context& context, const Network& network, size_t index);

  [[nodiscard]] const Objectives::Optimizer& identity() const { return *identity_; }

  // Fixes the schedule's length. Zero stands for unknown. Skipped steps shorten a run too, so a
  // checkpoint's length stands unless the settings that led to it have changed.
  void plan(int64_t steps, int64_t epochs, bool length_may_differ);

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
  [[nodiscard]] bool is_offloaded() const { return device_ != context_->device(); }

  void list_slots(std::vector<at::Tensor>& tensors) const;

  // Adds copies of the state that this rank must write.
  void save(const SliceWriter& target) const;
  void load(const SliceReader& source);

 private:
  struct Member {
    const Weight* weight;
    double rate_scale;
    std::vector<at::Tensor> slots;
    int64_t updates = 0;  // fewer than the optimizer's, if some steps did not use the weight
    at::Tensor device_rate;
    at::Tensor device_number;
  };

  [[nodiscard]] double rate_at(int64_t done, int64_t total) const;
  [[nodiscard]] double next_rate(int64_t uncounted_updates = 0) const;
  void attach(const at::Tensor& dials);
  void set_own_dials() const;
  void update_alike(std::span<const size_t> indices, double rate, const Factors& factors);

  Context* context_;
  const Objectives::Optimizer* identity_;
  std::string schedule_scope_;
  Interface<dsh_optimizer> rule_;
  Interface<dsh_schedule> schedule_;
  double base_rate_;
  bool by_epoch_;
  std::vector<std::string> slot_names_;
  std::vector<Member> members_;
  ScheduleState* schedule_state_ = nullptr;    // from `plan` on
  at::Device device_;                          // of the slices
  at::Tensor own_dials_;                       // undefined if it was given others
  std::map<std::string, double> rate_scales_;  // by the metric's name
  std::vector<dsh_tensor*> handles_;           // kept for its memory
};

}  // namespace dshost
