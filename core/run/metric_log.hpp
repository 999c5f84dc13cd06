// Takes the metrics that plugins log through dsh_run.
#pragma once

#include <c10/util/ScopeExit.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "core/run/meters.hpp"

namespace dshost {

class MetricLog {
 public:
  // They go into the next training row, unless they are logged within `collect`.
  explicit MetricLog(Meters& training) : destination_(&training) {}

  void add(const char* name, double sum, double weight) const {
    const std::string text = name != nullptr ? name : "";
    if (text.empty() || text == "step" || text == "epoch") {
      throw std::invalid_argument("a metric cannot be named '" + text +
                                  "'; give it a name other than 'step' and 'epoch'");
    }
    destination_->add(text, sum, weight);
  }

  // Runs `calls`, and adds what plugins log meanwhile to `destination`.
  template <class Calls>
  void collect(Meters& destination, const Calls& calls) {
    const auto restore = c10::make_scope_exit(
        [this, outer = std::exchange(destination_, &destination)] { destination_ = outer; });
    calls();
  }

 private:
  Meters* destination_;
};

}  // namespace dshost
