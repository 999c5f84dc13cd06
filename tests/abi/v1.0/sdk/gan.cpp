// Two optimizers, each with its own loss: a GAN (Goodfellow et al., 2014) that imitates the rows of
// the tensor "x".
//
//   dshost --tensors.dir DATA --optim.critic.lr 0.004 ./gan.so
#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <dshost/sdk/model.hpp>

class Gan : public dshost::Model {
 public:
  using Model::Model;

  void build(dshost::Builder& builder) override {
    const auto columns = host().option<int64_t>("columns");
    critic_ = builder.add("critic", perceptron(columns, 1), {.optimizer = "critic"});
    generator_ = builder.add("generator", perceptron(kNoise, columns), {.optimizer = "generator"});
  }

  // Runs once for each loss, in the manifest's order, and the critic is updated in between. Only
  // the weights of the current pass take gradients, so nothing needs detaching.
  void step(const dshost::Step& step) override {
    const at::Tensor fake = generator_->forward(noise(step).to(step["x"].device()));
    const at::Tensor verdict = critic_->forward(fake);
    if (step.pass() == kCriticPass) {
      const at::Tensor real_verdict = critic_->forward(step["x"]);
      step.loss((at::softplus(-real_verdict) + at::softplus(verdict)).sum(), step.size());
    } else {
      step.loss(at::softplus(-verdict).sum(), step.size());
    }
    step.output("x", fake);
  }

 private:
  static constexpr int32_t kCriticPass = 0;
  static constexpr int64_t kNoise = 4;
  static constexpr int64_t kWidth = 32;

  static torch::nn::Sequential perceptron(int64_t in, int64_t out) {
    return torch::nn::Sequential(torch::nn::Linear(in, kWidth), torch::nn::Tanh(),
                                 torch::nn::Linear(kWidth, out));
  }

  // A seed for each sample makes its noise the same on any rank and in any micro-batch.
  at::Tensor noise(const dshost::Step& step) const {
    const uint64_t seed = dsh_mix(run().seed, run().progress->step);
    std::vector<at::Tensor> rows;
    for (const int64_t key : step.keys()) {
      const auto generator = at::make_generator<at::CPUGeneratorImpl>(dsh_mix(seed, key));
      rows.push_back(at::randn({kNoise}, generator));
    }
    return at::stack(rows);
  }

  torch::nn::Sequential critic_{nullptr};
  torch::nn::Sequential generator_{nullptr};
};

DSHOST_PLUGIN(Gan, {
  "name": "gan", "kind": "model", "data": "tensors", "help": "Imitates the rows of x",
  "optimizers": [{"name": "critic", "loss": "critic_loss"},
                 {"name": "generator", "loss": "generator_loss"}],
  "options": [{"name": "columns", "type": "int", "default": 2, "min": 1, "help": "Columns of x"}],
  "defaults": {"max-epochs": 50, "optim.name": "adam", "optim.beta1": 0.5}
});
