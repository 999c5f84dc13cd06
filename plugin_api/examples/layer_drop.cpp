// Several backward calls in a step: a residual classifier that teaches its own sub-networks, which
// run only every second and every fourth block. It predicts the class "y" from the tensor "x".
//
//   dshost --tensors.dir DATA --model.inputs 8 --model.classes 3 ./layer_drop.so
#include <torch/nn/modules/linear.h>

#include <algorithm>
#include <dshost/sdk/model.hpp>

class LayerDrop : public dshost::Model {
 public:
  using Model::Model;

  void build(dshost::Builder& builder) override {
    input_ = builder.add("input", Linear(host().option<int64_t>("inputs"), kWidth));
    for (int i = 0; i < kBlocks; ++i) {
      blocks_.push_back(
          builder.unit("blocks." + std::to_string(i), [] { return Linear(kWidth, kWidth); }));
    }
    output_ = builder.add("output", Linear(kWidth, host().option<int64_t>("classes")));
  }

  void step(const dshost::Step& step) override {
    const at::Tensor logits = classify(step, 1);
    step.output("logits", logits);
    if (step.split() == dshost::Split::kPredict) return;

    const at::Tensor loss = at::cross_entropy_loss(logits, step["y"], {}, at::Reduction::Sum);
    if (!step.training()) {
      step.loss(loss, step.size());
      score(step, "accuracy", logits);
      score(step, "half_accuracy", classify(step, 2));
      score(step, "quarter_accuracy", classify(step, 4));
      return;
    }
    // Each backward call frees one network's activations before the next is run.
    const at::Tensor teacher = logits.detach().log_softmax(1);
    step.backward(loss);
    step.backward(distil(step, teacher, 2));
    step.loss(distil(step, teacher, 4), step.size());
  }

 private:
  using Linear = torch::nn::Linear;
  static constexpr int kBlocks = 4;
  static constexpr int64_t kWidth = 32;

  at::Tensor classify(const dshost::Step& step, int stride) {
    at::Tensor h = input_(step["x"]);
    for (int i = 0; i < kBlocks; i += stride) h = h + step.run(blocks_[i], h.tanh());
    return output_(h);
  }

  // The weight follows the step, and so needs no state of its own to survive a resume.
  at::Tensor distil(const dshost::Step& step, const at::Tensor& teacher, int stride) {
    const double weight =
        std::min(1.0, static_cast<double>(run().progress->step) / host().option<double>("ramp"));
    const at::Tensor student = classify(step, stride).log_softmax(1);
    return weight * at::kl_div(student, teacher, at::Reduction::Sum, /*log_target=*/true);
  }

  static void score(const dshost::Step& step, const char* name, const at::Tensor& logits) {
    step.metric(name, logits.argmax(1).eq(step["y"]).sum(), step.size());
  }

  Linear input_{nullptr};
  std::vector<dshost::Unit<Linear>> blocks_;
  Linear output_{nullptr};
};

DSHOST_PLUGIN(LayerDrop, {
  "name": "layer_drop", "kind": "model", "data": "tensors",
  "help": "A classifier distilled into its own shallower sub-networks",
  "options": [
    {"name": "inputs", "type": "int", "required": true, "min": 1, "help": "Columns of x"},
    {"name": "classes", "type": "int", "required": true, "min": 2, "help": "Values of y"},
    {"name": "ramp", "type": "int", "default": 100, "min": 1,
     "help": "Steps over which the weight of distillation rises from 0 to 1"}
  ],
  "defaults": {"max-epochs": 20}
});
