#include "core/step/step_mode.hpp"

#include <algorithm>

namespace dshost {
namespace {

// A reason is empty if this rank has none.
class Obstacles {
 public:
  Obstacles(const StepConfig& config, const Plugins& plugins, const ModelWeights& weights,
            const std::vector<Optimizer>& optimizers)
      : config_(&config), plugins_(&plugins), weights_(&weights), optimizers_(&optimizers) {}

  // It completes "each step waits to be checked, which ... needs".
  [[nodiscard]] std::string to_late_checks() const {
    constexpr uint64_t kEither = DSH_PROMISE_LATE_CHECKS | DSH_PROMISE_REPLAYABLE;
    if (std::string reason = to_updating_unchecked(kEither); !reason.empty()) return reason;
    return first_listener({DSH_EVENT_STEP_START, DSH_EVENT_AFTER_BACKWARD, DSH_EVENT_STEP_END},
                          /*unless_it_promises=*/kEither);
  }

  // It completes "replay is not possible with ...".
  [[nodiscard]] std::string to_replay() const {
    if (std::string reason = to_updating_unchecked(DSH_PROMISE_REPLAYABLE); !reason.empty()) {
      return reason;
    }
    // It sets the generator's state during backward, which a graph cannot hold.
    if (weights_->config().recomputes) return "--recompute";
    // These events come between any two replays, and could change its ways unseen.
    const Instance& model = weights_->model().instance();
    for (const int32_t event : {DSH_EVENT_STEP_START, DSH_EVENT_STEP_END, DSH_EVENT_METRICS}) {
      if (listens_to(model, event)) return "a model that listens to steps or metrics";
    }
    return first_listener({DSH_EVENT_AFTER_BACKWARD, DSH_EVENT_SPAN});
  }

 private:
  static std::string describe(const Instance& plugin) {
    return "the " + plugin.kind + " '" + plugin.name + "'";
  }

  [[nodiscard]] std::string to_updating_unchecked(uint64_t promise) const {
    if (weights_->config().is_invariant) return "--invariant";
    if (std::string inspection = config_->inspection(); !inspection.empty()) return inspection;
    if (weights_->config().losses.size() > 1) return "a model with several losses";
    if (!first_listener({DSH_EVENT_BEFORE_UPDATE}).empty()) {
      return "a plugin that reads the gradients";
    }
    if (std::ranges::any_of(*optimizers_, &Optimizer::is_offloaded)) return "an update on the CPU";
    for (const Optimizer& optimizer : *optimizers_) {
      if (!optimizer.obeys_skip() || (promises_of(optimizer.plugin()) & promise) == 0) {
        return "this optimizer";
      }
    }
    for (const Instance* part : {&weights_->model().instance(), &weights_->strategy().instance()}) {
      if ((promises_of(*part) & promise) == 0) return describe(*part);
    }
    return "";
  }

  [[nodiscard]] std::string first_listener(std::initializer_list<int32_t> events,
                                           uint64_t unless_it_promises = 0) const {
    for (const Instance& plugin : plugins_->all()) {
      const auto listens = [&](int32_t event) { return listens_to(plugin, event); };
      if (std::ranges::any_of(events, listens) && (promises_of(plugin) & unless_it_promises) == 0) {
        return describe(plugin);
      }
    }
    return "";
  }

  const StepConfig* config_;
  const Plugins* plugins_;
  const ModelWeights* weights_;
  const std::vector<Optimizer>* optimizers_;
};

bool checks_late(Wish wish, const Ranks& ranks, const Obstacles& obstacles) {
  if (wish == Wish::kOff || (wish == Wish::kAuto && ranks.device().is_cpu())) return false;

  const std::string reason = ranks.first_reason(obstacles.to_late_checks());
  if (reason.empty()) {
    ranks.host().debug("steps are checked late");
  } else {
    ranks.host().info(
        "each step waits for the device to check its loss (--check-steps now), which " + reason +
        " needs");
  }
  return reason.empty();
}

bool replays(Wish wish, const Ranks& ranks, const Device& device, const Obstacles& obstacles) {
  const auto graphs = device.graphs();
  const bool by_default = graphs && (*graphs)->by_default != 0;
  if (wish == Wish::kOff || (wish == Wish::kAuto && !by_default)) return false;
  if (!graphs) {
    throw UsageError("--replay on is not possible: the accelerator '" +
                     device.accelerator().instance().name +
                     "' cannot capture steps as CUDA graphs in this run");
  }

  const std::string reason = ranks.first_reason(obstacles.to_replay());
  if (reason.empty()) return true;
  if (wish == Wish::kOn) {
    throw UsageError("--replay on is not possible with " + reason + "; pass --replay auto or off");
  }
  ranks.host().info("steps run eagerly, since replay is not possible with " + reason);
  return false;
}

}  // namespace

StepMode choose_step_mode(const StepConfig& config, const Ranks& ranks, const Device& device,
                          const Plugins& plugins, const ModelWeights& weights,
                          const std::vector<Optimizer>& optimizers) {
  const Obstacles obstacles(config, plugins, weights, optimizers);
  return {.late = checks_late(config.late_checks, ranks, obstacles),
          .replays = replays(config.replay, ranks, device, obstacles)};
}

}  // namespace dshost
