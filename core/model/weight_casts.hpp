// Under autocast, autograd saves each weight's 16-bit copy for backward, so a rank would hold the
// whole model although its strategy frees every unit. This drops those copies, and casts again.
#pragma once

#include <memory>

namespace torch::autograd {
struct SavedVariableHooks;
}

namespace dshost {

// Applies to what autograd saves on this thread during the object's life.
class WeightCasts {
 public:
  WeightCasts();
  WeightCasts(const WeightCasts&) = delete;
  WeightCasts& operator=(const WeightCasts&) = delete;
  ~WeightCasts();

  // For the next tensor that autograd saves; null if no object lives.
  static std::unique_ptr<torch::autograd::SavedVariableHooks> hooks();
};

}  // namespace dshost
