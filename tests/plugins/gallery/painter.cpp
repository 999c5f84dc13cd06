// A model that logs tensors: from its step, from inside a unit, and in shapes that are wrong.
#include <torch/nn/pimpl.h>

#include <dshost/sdk/media.hpp>
#include <dshost/sdk/model.hpp>

namespace {

struct Scale : torch::nn::Module {
  explicit Scale(const dshost::Media& media)
      : media(media), weight(register_parameter("weight", torch::ones(4))) {}

  at::Tensor forward(const at::Tensor& x) const {
    media.histogram("inside", x);
    return (x * weight).tanh();
  }

  dshost::Media media;
  at::Tensor weight;
};

class Painter : public dshost::Model {
 public:
  using Model::Model;

  int64_t open(dshost::Split /*split*/) override { return 5; }

  dshost::Batch batch(const dshost::BatchRequest& /*request*/, const at::Tensor& keys) override {
    return {{"x", keys.unsqueeze(1) + at::arange(4) / 4}};
  }

  void build(dshost::Builder& builder) override {
    scale_ = builder.unit("scale", [&] { return torch::nn::ModuleHolder<Scale>(media_); });
    traits().uses_collectives = 1;
  }

  void step(const dshost::Step& step) override {
    const at::Tensor y = step.run(scale_, at::dropout(step["x"], 0.5, step.training()));
    step.loss(y.square().sum(), step.size());
    media_.scalar(step.training() ? "train/key" : "val/key", static_cast<double>(step.keys()[0]));
    if (step.training() && run().progress->step == 0) show(host().option<std::string>("show"), y);
  }

 private:
  void show(const std::string& what, const at::Tensor& activations) const {
    const at::Tensor ramp = at::arange(24).reshape({2, 3, 4});
    if (what == "tensors") {
      media_.image("transposed", (ramp[0] / 8).t());
      media_.image("grid", ramp.reshape({3, 1, 2, 4}).to(at::kByte));
      media_.image("mask", ramp[0].lt(2));
      media_.audio("half", (ramp[0][0] / 4).to(at::kBFloat16), 16000);
      media_.histogram("whole", ramp);
      media_.histogram("attached", activations);
    }
    if (what == "channels-last") media_.image("x", at::zeros({8, 8, 3}));
    if (what == "integers") media_.image("x", ramp[0]);
    if (what == "undefined") media_.histogram("x", at::Tensor());
    if (what == "huge") media_.image("x", at::zeros({1}).expand({100'000, 100'000}));
    if (what == "unnamed") media_.text("", "x");
  }

  dshost::Media media_ = dshost::Media(host()).every_rank();
  dshost::Unit<torch::nn::ModuleHolder<Scale>> scale_{0, nullptr};
};

}  // namespace

DSHOST_PLUGIN(Painter, {
  "name": "painter", "kind": "model", "help": "Logs tensors, for tests",
  "options": [{"name": "show", "type": "string", "default": "", "help": "What the first step logs"}],
  "defaults": {"batch-size": 1, "max-epochs": 1}
});
