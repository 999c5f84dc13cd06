// What follows from a loss or gradient that is not finite.
#pragma once

#include <c10/util/StringUtil.h>

#include "core/run/ranks.hpp"
#include "core/step/loss_scale.hpp"

namespace dshost {

// Throws, unless the loss scale is to blame or the user has asked for such steps to be skipped.
inline void excuse_or_fail(const StepNumbers& numbers, const StepConfig& config, const Ranks& ranks,
                           const LoopState& state, LossScale& loss_scale) {
  const int64_t step = state.step + 1;
  const bool loss_is_finite = numbers.loss_is_finite();
  if (loss_is_finite && loss_scale.shrink()) {
    ranks.host().debug(
        c10::str("step ", step, " overflowed; the loss scale is now ", loss_scale.value()));
    return;
  }
  const std::string fault = c10::str(
      loss_is_finite ? "the gradient" : "the loss", " is not finite in step ", step,
      loss_is_finite && loss_scale.is_dynamic() ? ", even at the smallest loss scale" : "");
  if (!config.skips_non_finite) {
    throw std::runtime_error(fault +
                             "; check the data, lower --optim.lr, or pass --non-finite skip");
  }
  ranks.warn_once(fault + "; skipping its samples");
}

inline void count_skipped_step(LoopState& state) {
  // More than any loss scale needs to come down. Beyond it, a run would skip for ever.
  constexpr int64_t kMostSkipsInARow = 1000;
  ++state.skipped_steps;
  if (++state.skipped_in_a_row >= kMostSkipsInARow) {
    throw std::runtime_error(
        c10::str(kMostSkipsInARow, " steps in a row were skipped after step ", state.step,
                 ": in each, every label was ignored, or the loss or gradient was not finite or "
                 "was a spike. Check the data, or lower --optim.lr"));
  }
}

}  // namespace dshost
