#include "core/loop/check_timing.hpp"

#include <algorithm>
#include <dshost/sdk/tensor.hpp>

namespace dshost {
namespace {

// Empty if this rank has none.
std::string reason_to_wait(const Context& context, const Network& network,
                           const std::vector<Optimizer>& optimizers) {
  if (context.settings.get<std::string>("precision") == "fp16") return "fp16's loss scale";
  if (context.settings.get<std::string>("non-finite") == "skip") return "--non-finite skip";
  if (network.objectives().losses.size() > 1) return "a model with several losses";
  if (context.events.wanted(DSH_EVENT_BEFORE_UPDATE)) return "a plugin that reads the gradients";
  if (!std::ranges::all_of(optimizers, &Optimizer::obeys_skip)) return "this optimizer";
  const auto is_offloaded = [&](const Weight& weight) {
    return weight.slice != nullptr && borrow(weight.slice->values).device() != context.device();
  };
  return std::ranges::any_of(network.weights(), is_offloaded) ? "an update on the CPU" : "";
}

}  // namespace

bool checks_late(const Context& context, const Network& network,
                 const std::vector<Optimizer>& optimizers) {
  const auto timing = context.settings.get<std::string>("check-steps");
  if (timing == "now" || (timing == "auto" && context.device().is_cpu())) return false;

  for (const std::string& reason :
       context.ranks().gather(reason_to_wait(context, network, optimizers))) {
    if (reason.empty()) continue;
    context.host.info("each step waits to be checked, which " + reason + " needs");
    return false;
  }
  context.host.debug("steps are checked late");
  return true;
}

}  // namespace dshost
