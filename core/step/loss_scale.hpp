// fp16's dynamic loss scale, by the rule of PyTorch's GradScaler. Other precisions keep it at 1.
#pragma once

#include <algorithm>

#include "core/run/config.hpp"
#include "core/run/loop_state.hpp"
#include "core/step/step_numbers.hpp"

namespace dshost {

class LossScale {
 public:
  LossScale(const StepConfig& config, LoopState& state)
      : state_(&state),
        dynamic_(config.first_loss_scale.has_value()),
        window_(config.loss_scale_window) {
    if (dynamic_) state.loss_scale = *config.first_loss_scale;
  }

  [[nodiscard]] bool is_dynamic() const { return dynamic_; }
  [[nodiscard]] double value() const { return dynamic_ ? state_->loss_scale : 1; }

  // What it will be once a step with this verdict has been counted.
  [[nodiscard]] double value_after(Verdict verdict) const {
    if (!dynamic_ || verdict == Verdict::kUnsound) return value();
    if (verdict == Verdict::kOverflow) return std::max(kSmallest, value() / 2);
    const bool grows = state_->updates_at_this_scale + 1 >= window_;
    return grows ? std::min(kLargest, value() * 2) : value();
  }

  // Returns false if the scale cannot be to blame.
  bool shrink() {
    if (value() <= kSmallest) return false;
    state_->loss_scale = value_after(Verdict::kOverflow);
    state_->updates_at_this_scale = 0;
    return true;
  }

  void count_update() {
    if (!dynamic_) return;
    state_->loss_scale = value_after(Verdict::kUpdate);
    if (++state_->updates_at_this_scale >= window_) state_->updates_at_this_scale = 0;
  }

 private:
  static constexpr double kSmallest = 1;
  static constexpr double kLargest = 0x1p100;  // well inside fp32

  LoopState* state_;
  bool dynamic_;
  int64_t window_;
};

}  // namespace dshost
