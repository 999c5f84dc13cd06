// When the loop learns whether a step was sound, and whether steps may be replayed.
#pragma once

#include <vector>

#include "core/run/device.hpp"
#include "core/step/optimizer.hpp"

namespace dshost {

struct StepMode {
  bool late = false;     // a step's verdict is read once the next step is queued
  bool replays = false;  // it may yet turn out that no step can be

  // Otherwise the device decides alone whether to update.
  [[nodiscard]] bool waits_before_update() const { return !late && !replays; }
};

// Collective. Follows --check-steps and --replay as far as this run's plugins allow.
StepMode choose_step_mode(const StepConfig& config, const Ranks& ranks, const Device& device,
                          const Plugins& plugins, const ModelWeights& weights,
                          const std::vector<Optimizer>& optimizers);

}  // namespace dshost
