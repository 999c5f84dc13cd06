// A model with state of each scope, which it reads in LOAD alone, as those of ABI 1.0 do. Its
// outputs show that state, and the step that it believes to be at.
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <torch/nn/modules/linear.h>

#include <dshost/sdk/model.hpp>
#include <fstream>
#include <thread>

namespace {

class Stateful : public dshost::Model {
 public:
  explicit Stateful(dshost::Host host) : Model(host), mean_(host.option<double>("first-mean")) {
    on(DSH_EVENT_SAVE, [this, host](const dsh_event& event) {
      dshost::State(host, event).put("mean", mean_);
      dshost::State(host, event, DSH_STATE_TRAINING).put("batches", batches_);
      const at::Tensor slice = at::zeros(layer_.module->weight.sizes());
      put_tensor(dshost::State(host, event), "mask/layer.weight", slice);  // named as slices are
      host.check(event.state->put_slice(event.state, "trace", 0, dshost::lend(slice)));
    });
    on(DSH_EVENT_LOAD, [this, host](const dsh_event& event) {
      dshost::State(host, event).get("mean", mean_);
      dshost::State(host, event, DSH_STATE_TRAINING).get("batches", batches_);
    });
  }

  int64_t open(dshost::Split /*split*/) override { return 8; }

  dshost::Batch batch(const dshost::BatchRequest& /*request*/, const at::Tensor& keys) override {
    return {{"x", keys.to(at::kFloat).unsqueeze(1)}};
  }

  void build(dshost::Builder& builder) override {
    if (const auto table = host().option<std::optional<std::string>>("table")) {
      if (!std::ifstream(*table)) throw std::runtime_error("cannot read " + *table);
    }
    const auto width = host().option<int64_t>("width");
    layer_ = builder.unit("layer", [&] { return torch::nn::Linear(1, width); });
    scratch_ = builder.add_buffer("scratch", at::zeros({1}));
  }

  void step(const dshost::Step& step) override {
    const at::Tensor y = step.run(layer_, step["x"].sub_(mean_));
    step.loss(y.square().sum(), step.size());
    if (step.training()) {
      ++batches_;
      return;
    }
    // Two calls that shared this buffer would read each other's value.
    scratch_.copy_(step["x"][0]);
    std::this_thread::sleep_for(std::chrono::duration<double>(host().option<double>("pause")));
    const auto each = [&](double value) { return at::full({step.size()}, value); };
    step.output("y", y.narrow(1, 0, 2));
    step.output("first", scratch_.expand({step.size()}));
    step.output("mean", each(mean_));
    step.output("batches", each(static_cast<double>(batches_)));
    step.output("step", step.clock()[0].expand({step.size()}));
  }

 private:
  double mean_;
  int64_t batches_ = 0;
  dshost::Unit<torch::nn::Linear> layer_{0, nullptr};
  at::Tensor scratch_;
};

}  // namespace

DSHOST_PLUGIN(Stateful, {
  "name": "stateful", "kind": "model", "version": "2.5", "help": "A model with state, for tests",
  "options": [
    {"name": "first-mean", "type": "float", "default": 0, "alters-result": false,
     "transient": true, "help": "Stands for a figure that is learnt from the data"},
    {"name": "width", "type": "int", "default": 2, "min": 2, "help": "Outputs of the layer"},
    {"name": "pause", "type": "float", "default": 0, "alters-result": false,
     "help": "Seconds that an evaluation's step sleeps"},
    {"name": "table", "type": "path", "packed": true, "help": "A file that the model needs"}
  ],
  "defaults": {"batch-size": 4, "max-steps": 6}
});
