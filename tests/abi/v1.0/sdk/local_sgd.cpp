// Local SGD: each rank follows its own gradient, and every few steps all average their weights.
#include <dshost/sdk/group.hpp>
#include <dshost/sdk/strategy.hpp>

namespace {

class LocalSgd : public dshost::ReplicatedStrategy {
 public:
  explicit LocalSgd(dshost::Host host)
      : ReplicatedStrategy(host), group_(host), every_(host.option<int64_t>("every")) {
    // The core then saves each rank's weights and optimizer state, and publishes `consensus`.
    let_ranks_diverge();
  }

 private:
  void start() override {
    for (const Weight& weight : weights()) group_.broadcast(weight.tensor.variable_data()).wait();
  }

  // Only the tally is summed. The core will divide by the weight of all ranks' samples, so a rank's
  // own gradient must stand for theirs too.
  void reduce(int32_t pass, const at::Tensor& tally) override {
    dshost::Group::Work tallying = group_.sum(tally);
    for (const Weight& weight : weights()) {
      const at::Tensor& gradient = weight.tensor.grad();
      if (weight.pass == pass && gradient.defined()) gradient.mul_(group_.size());
    }
    tallying.wait();
  }

  // The mean, so that all ranks clip alike, and all notice a gradient that is not finite.
  void agree_on_squared_norm(const at::Tensor& squares) override {
    group_.sum(squares).wait();
    squares.div_(group_.size());
  }

  // Counting by the run's steps leaves this plugin nothing of its own to save.
  void after_update(int32_t pass) override {
    if ((run().progress->step + 1) % every_ != 0) return;
    for (const Weight& weight : weights()) {
      if (weight.pass != pass && !weight.is_buffer) continue;
      weight.tensor.variable_data().copy_(consensus(weight));
    }
  }

  at::Tensor consensus(const Weight& weight) override {
    const at::Tensor own = weight.tensor.detach();
    if (!own.is_floating_point()) {  // such as batch norm's count of batches
      const at::Tensor first = own.clone();
      group_.broadcast(first).wait();
      return first;
    }
    // In fp64, the mean of equal copies is exactly their value.
    const at::Tensor sum = own.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
    group_.sum(sum).wait();
    return sum.div_(group_.size()).to(own.scalar_type());
  }

  dshost::Group group_;
  int64_t every_;
};

}  // namespace

DSHOST_PLUGIN(LocalSgd, {
  "name": "local_sgd", "kind": "strategy",
  "help": "Ranks step alone, and average their weights now and then",
  "differs-from-single": "ranks average their weights only now and then",
  "options": [
    {"name": "every", "type": "int", "default": 8, "min": 1, "alters-result": true,
     "help": "Steps between averagings"}
  ]
});
