// Keeps an exponential moving average of the weights, and has it validated, saved and written as
// the result in their place. Each rank averages only its own slices, so under `sharded` the average
// is sharded too, and no step needs a collective.
#include <dshost/sdk/plugin.hpp>
#include <dshost/sdk/weights.hpp>
#include <vector>

namespace {

class Ema : public dshost::Plugin {
 public:
  explicit Ema(dshost::Host host)
      : Plugin(host), weights_(host), decay_(host.option<double>("decay")) {
    promise(DSH_PROMISE_NO_STEP_METRICS);
    on(DSH_EVENT_STEP_END, [this](const dsh_event& event) {
      if ((event.flags & DSH_FLAG_SKIPPED) == 0) update();
    });
    on(DSH_EVENT_PUBLISH, [this](const dsh_event&) { publish(); });
    on(DSH_EVENT_SAVE, [this, host](const dsh_event& event) { save({host, event}); });
    on(DSH_EVENT_LOAD, [this, host](const dsh_event& event) { load({host, event}); });
  }

 private:
  // The tensors are undefined if this rank has no slice of the weight.
  struct Average {
    uint64_t weight;
    at::Tensor current;
    at::Tensor mean;
  };

  // As PyTorch's AveragedModel does, it begins after the first update, and leaves buffers alone.
  void begin() {
    for (uint64_t weight = 0; weight < weights_.count(); ++weight) {
      if ((weights_.describe(weight).flags & (DSH_WEIGHT_BUFFER | DSH_WEIGHT_FROZEN)) != 0)
        continue;
      const at::Tensor slice = weights_.read_slice(weight);
      averages_.push_back({weight, slice, slice.defined() ? slice.clone() : slice});
    }
  }

  void update() {
    if (averages_.empty()) begin();
    for (const Average& average : averages_) {
      if (average.mean.defined()) average.mean.lerp_(average.current, 1 - decay_);
    }
  }

  // The core puts the weights being trained back afterwards, and keeps them in checkpoints.
  void publish() const {
    for (const Average& average : averages_) weights_.write_slice(average.weight, average.mean);
  }

  void save(const dshost::State& state) const {
    state.put("begun", !averages_.empty());
    for (const Average& average : averages_) {
      if (average.mean.defined()) put_slice(state, "mean", average.weight, average.mean);
    }
  }

  void load(const dshost::State& state) {
    bool begun = false;
    if (!state.get("begun", begun) || !begun) return;
    begin();
    for (const Average& average : averages_) {
      const at::Tensor saved = get_slice(state, "mean", average.weight);
      if (saved.defined()) average.mean.copy_(saved);
    }
  }

  dshost::Weights weights_;
  double decay_;
  std::vector<Average> averages_;
};

}  // namespace

DSHOST_PLUGIN(Ema, {
  "name": "ema", "kind": "callback",
  "help": "Validates and writes a moving average of the weights",
  "options": [
    {"name": "decay", "type": "float", "default": 0.999, "min": 0, "max": 1, "alters-result": true,
     "help": "The share of the average that a step keeps"}
  ]
});
