// Data parallelism at its plainest: every rank holds the model, and sums gradients after backward.
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include <dshost/sdk/group.hpp>
#include <dshost/sdk/strategy.hpp>

namespace {

class Strategy : public dshost::ReplicatedStrategy {
 public:
  explicit Strategy(dshost::Host host) : ReplicatedStrategy(host), group_(host) {}

 private:
  void start() override {
    for (const Weight& weight : weights()) take_from_rank_0(weight);
  }

  // Every rank must call the same collectives in the same order, even one that had no samples.
  void reduce(int32_t pass, const at::Tensor& tally) override {
    group_.sum(tally).wait();
    const at::Tensor users = count_users(tally.device());
    int64_t index = 0;
    for (const Weight& weight : weights()) {
      if (weight.is_buffer) take_from_rank_0(weight);
      // A weight that no rank used keeps no gradient, and so is not updated.
      if (users[index++].item<float>() == 0 || weight.pass != pass) continue;
      at::Tensor& gradient = weight.tensor.mutable_grad();
      gradient =
          gradient.defined() ? gradient.to_dense().contiguous() : at::zeros_like(weight.tensor);
      group_.sum(gradient).wait();
    }
  }

  // For each weight, how many ranks have a gradient.
  at::Tensor count_users(at::Device device) const {
    std::vector<float> used;
    for (const Weight& weight : weights()) used.push_back(weight.tensor.grad().defined() ? 1 : 0);
    const at::Tensor users = at::tensor(used).to(device);
    group_.sum(users).wait();
    return users.cpu();
  }

  void take_from_rank_0(const Weight& weight) const {
    const at::Tensor values = weight.tensor.variable_data();
    if (values.numel() > 0) group_.broadcast(values.view(-1).view(at::kByte)).wait();
  }

  dshost::Group group_;
};

}  // namespace

DSHOST_PLUGIN(Strategy, {
  "name": "my_strategy", "kind": "strategy", "help": "Sums each gradient over the ranks"
});
