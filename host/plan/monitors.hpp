// Which metric each plugin watches, and whether lower or higher is better.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "host/plan/choice.hpp"

namespace dshost::host {

struct Monitor {
  std::string scope;                  // of the plugin
  std::optional<std::string> metric;  // nothing if its own default stands
  std::string mode;                   // "min" or "max"
};

// "min" or "max", for a metric whose name is a common one.
std::optional<std::string> usual_mode(const std::string& metric);

// For each plugin whose manifest says "monitors". Refuses a metric of unknown direction.
std::vector<Monitor> choose_monitors(const Layers& layers, const std::vector<Choice>& plugins);

}  // namespace dshost::host
