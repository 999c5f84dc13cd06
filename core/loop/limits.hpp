// When a run is complete.
#pragma once

#include <algorithm>
#include <optional>

#include "core/loop/settings.hpp"

namespace dshost {

struct Limits {
  // A run without any limit trains for one epoch.
  explicit Limits(const Settings& settings)
      : steps(settings.find<int64_t>("max-steps")), epochs(settings.find<int64_t>("max-epochs")) {
    if (!steps && !epochs && !settings.find<double>("max-time")) epochs = 1;
  }

  [[nodiscard]] bool reached(int64_t step, int64_t epoch) const {
    return (steps && step >= *steps) || (epochs && epoch >= *epochs);
  }

  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;
};

// The lower of two limits, either of which may be absent.
inline std::optional<int64_t> tighter(std::optional<int64_t> a, std::optional<int64_t> b) {
  if (a && b) return std::min(*a, *b);
  return a ? a : b;
}

}  // namespace dshost
