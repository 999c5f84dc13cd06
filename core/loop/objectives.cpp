#include "core/loop/objectives.hpp"

#include <algorithm>

#include "core/job.hpp"

namespace dshost {

Objectives::Objectives(const Job& job) {
  const auto model = std::ranges::find(job.plugins, "model", &JobPlugin::kind);
  for (const auto& entry : model->manifest.value("optimizers", nlohmann::json::array())) {
    const std::string loss = entry.value("loss", "loss");
    const auto pass = std::ranges::find(losses, loss) - losses.begin();
    if (pass == std::ssize(losses)) losses.push_back(loss);
    optimizers.push_back({.name = entry.at("name"), .pass = static_cast<int32_t>(pass)});
  }
  if (optimizers.empty()) {
    optimizers.push_back({.pass = 0});
    losses.emplace_back("loss");
  }
}

}  // namespace dshost
