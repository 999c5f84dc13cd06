// Keeps an exponential moving average of the weights, and has it validated, saved and written as
// the result in their place. Each rank averages only its own slices, so under `sharded` the average
// is sharded too, and no step needs a collective.
#include <ATen/ops/_foreach_lerp.h>
#include <ATen/ops/isfinite.h>
#include <ATen/ops/where.h>

#include <cmath>
#include <dshost/sdk/plugin.hpp>
#include <dshost/sdk/weights.hpp>
#include <vector>

namespace {

// An average that owes more than this share to the weights that it began with is worth a warning.
constexpr double kLargestFirstShare = 0.1;

class Ema : public dshost::Plugin {
 public:
  explicit Ema(dshost::Host host) : Plugin(host), weights_(host) {
    if (run().command != DSH_FIT) return;
    refuse_python_models();
    promise(DSH_PROMISE_NO_STEP_METRICS);
    on(DSH_EVENT_STEP_END, [this](const dsh_event& event) {
      if ((event.flags & DSH_FLAG_SKIPPED) == 0) end_step(run().progress->step);
    });
    on(DSH_EVENT_PUBLISH, [this](const dsh_event&) { publish(); });
    on(DSH_EVENT_SAVE, [this, host](const dsh_event& event) { save({host, event}); });
    on(DSH_EVENT_LOAD,
       [this, host](const dsh_event& event) { load({host, event}, event.checkpoint->step); });
    on(DSH_EVENT_RUN_END, [this](const dsh_event& event) {
      if (run().rank == 0 && (event.flags & DSH_FLAG_SUSPENDED) == 0) warn_if_useless();
    });
  }

 private:
  // The tensors are undefined if this rank has no slice of the weight, or that holds integers.
  struct Average {
    uint64_t weight;
    bool is_buffer;
    at::Tensor current;
    at::Tensor mean;
  };

  // Lightning writes checkpoints of its own, which would hold the average without the weights being
  // trained. Only a model that runs its own steps has no value for an option of the core's step.
  void refuse_python_models() const {
    if (host().setting<std::optional<bool>>("data.shuffle")) return;
    throw dshost::UsageError(
        "ema cannot average a Python model; use Lightning's callback EMAWeightAveraging instead");
  }

  void end_step(int64_t step) {
    if (updates_ == 0 && step >= start_step_) {
      begin();
      updates_ = 1;
    } else if (updates_ > 0 && step % every_ == 0) {
      update(1 - decay());
      ++updates_;
    }
  }

  // In 16 bits, the small share that a step adds would be rounded away.
  void begin() {
    for (uint64_t weight = 0; weight < weights_.count(); ++weight) {
      const uint32_t flags = weights_.describe(weight).flags;
      const bool is_buffer = (flags & DSH_WEIGHT_BUFFER) != 0;
      if (is_buffer ? !averages_buffers_ : (flags & DSH_WEIGHT_FROZEN) != 0) continue;
      Average& average = averages_.emplace_back(Average{.weight = weight, .is_buffer = is_buffer});
      const at::Tensor slice = weights_.read_slice(weight);
      if (!slice.defined() || !slice.is_floating_point()) continue;
      average.current = slice;
      average.mean = slice.to(c10::promoteTypes(slice.scalar_type(), at::kFloat),
                              /*non_blocking=*/false, /*copy=*/true);
    }
  }

  // The warm-up is that of TensorFlow's ExponentialMovingAverage.
  [[nodiscard]] double decay() const {
    const auto updates = static_cast<double>(updates_);
    return warms_up_ ? std::min(decay_, (1 + updates) / (10 + updates)) : decay_;
  }

  void update(double share) const {
    std::vector<at::Tensor> means;
    std::vector<at::Tensor> currents;
    for (const auto& [weight, is_buffer, current, mean] : averages_) {
      if (!mean.defined()) continue;
      if (!is_buffer && !is_invariant_ && current.dtype() == mean.dtype()) {
        means.push_back(mean);
        currents.push_back(current);
        continue;
      }
      // A fused kernel may round the end of a slice differently, and where slices end depends on
      // the ranks. Separate operations round every element alike.
      mean.add_(current.sub(mean).mul_(share));
      // A mask may hold infinities, whose difference is NaN.
      if (is_buffer) mean.copy_(at::where(at::isfinite(mean), mean, current));
    }
    if (!means.empty()) at::_foreach_lerp_(means, currents, share);
  }

  // The core puts the weights being trained back afterwards, and keeps them in checkpoints.
  void publish() const {
    for (const Average& average : averages_) weights_.write_slice(average.weight, average.mean);
  }

  void save(const dshost::State& state) const {
    state.put("begun", updates_ > 0);
    state.put("updates", updates_);
    for (const Average& average : averages_) {
      if (average.mean.defined()) put_slice(state, "mean", average.weight, average.mean);
    }
  }

  void load(const dshost::State& state, int64_t step) {
    bool begun = false;
    if (!state.get("begun", begun) || !begun) return;
    // In release 1.0 this plugin was an example, which averaged every step and kept no count.
    if (!state.get("updates", updates_)) updates_ = step;
    begin();
    for (const Average& average : averages_) {
      const at::Tensor saved = get_slice(state, "mean", average.weight);
      if (saved.defined()) average.mean.copy_(saved);
    }
  }

  void warn_if_useless() const {
    if (updates_ == 0) {
      host().warn("the run ended before --ema.start-step, so its weights are not averaged");
      return;
    }
    const double first_share = std::pow(decay_, static_cast<double>(updates_ - 1));
    if (warms_up_ || first_share <= kLargestFirstShare) return;
    host().warn(std::to_string(std::lround(100 * first_share)) +
                "% of the average still comes from the weights at --ema.start-step; for a run "
                "of this length, pass --ema.warmup or a lower --ema.decay");
  }

  dshost::Weights weights_;
  double decay_ = host().option<double>("decay");
  bool warms_up_ = host().option<bool>("warmup");
  int64_t start_step_ = host().option<int64_t>("start-step");
  int64_t every_ = host().option<int64_t>("every");
  bool averages_buffers_ = host().option<bool>("buffers");
  bool is_invariant_ = host().setting<std::optional<bool>>("invariant").value_or(false);
  int64_t updates_ = 0;  // the first of which is a copy
  std::vector<Average> averages_;
};

}  // namespace

DSHOST_PLUGIN(Ema, {
  "name": "ema", "kind": "callback",
  "help": "Validates and saves an exponential moving average of the weights",
  "options": [
    {"name": "decay", "type": "float", "default": 0.999, "min": 0, "max": 1, "alters-result": true,
     "help": "Each update sets the average to decay * average + (1 - decay) * weights"},
    {"name": "warmup", "type": "bool", "default": false, "alters-result": true,
     "help": "Forget the first weights sooner: after n updates, the decay is at most (1 + n) / (10 + n)"},
    {"name": "start-step", "type": "int", "default": 1, "min": 0, "alters-result": true,
     "help": "Start averaging at this step; until then the trained weights are used"},
    {"name": "every", "type": "int", "default": 1, "min": 1, "alters-result": true,
     "help": "Update the average every this many steps"},
    {"name": "buffers", "type": "bool", "default": false, "alters-result": true,
     "help": "Also average floating-point buffers, such as batch norm's statistics"}
  ]
});
