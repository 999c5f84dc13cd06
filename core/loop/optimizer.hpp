// One of the model's optimizers: its plugin, its schedule, and the state of this rank's slices.
#pragma once

#include <dshost/optimizer.h>
#include <dshost/schedule.h>

#include <string>
#include <vector>

#include "core/loop/network.hpp"
#include "core/store/tensor_set.hpp"
#include "core/store/tensor_writer.hpp"

namespace dshost {

class Optimizer {
 public:
  Optimizer(Context& context, const Network& network, size_t index);

  [[nodiscard]] const Objectives::Optimizer& identity() const { return *identity_; }

  // Fixes the schedule's length, unless a checkpoint has. Zero stands for unknown.
  void plan(int64_t steps, int64_t epochs);

  // Applies the gradients that the strategy holds, and returns the rate that it used.
  double update();

  // Adds copies of the state that this rank must write.
  void save(std::vector<store::Piece>& pieces) const;
  void load(const store::TensorSet& source);

 private:
  struct Member {
    const Weight* weight;
    double rate_scale;
    std::vector<at::Tensor> slots;
    int64_t updates = 0;  // fewer than the optimizer's, if some steps did not use the weight
  };

  [[nodiscard]] double rate_at(int64_t done, int64_t total) const;
  void update_alike(const std::vector<const Member*>& members, double rate) const;

  Context* context_;
  const Objectives::Optimizer* identity_;
  std::string schedule_scope_;
  Interface<dsh_optimizer> rule_;
  Interface<dsh_schedule> schedule_;
  double base_rate_;
  bool by_epoch_;
  std::vector<std::string> slot_names_;
  std::vector<Member> members_;
};

}  // namespace dshost
