// Data parallelism: every rank holds the whole model, and gradients are summed.
#include <algorithm>
#include <dshost/sdk/strategy.hpp>
#include <map>

#include "buckets.hpp"

namespace {

class Ddp : public dshost::ReplicatedStrategy {
 public:
  explicit Ddp(dshost::Host host)
      : ReplicatedStrategy(host),
        group_(host),
        uses_buckets_(!obey_invariant() && group_.size() > 1) {
    promise(DSH_PROMISE_REPLAYABLE);
  }

 private:
  void start() override {
    if (group_.size() == 1) return;
    // The seed gives every rank the same weights, unless the model drew on something else.
    for (const Weight& weight : weights()) {
      const at::Tensor values = weight.tensor.variable_data();
      if (values.numel() > 0) group_.broadcast(values.view(-1).view(at::kByte)).wait();
    }
    std::vector<at::Tensor> buffers;
    for (const Weight& weight : weights()) {
      if (weight.is_buffer) buffers.push_back(weight.tensor);
    }
    buffers_ = dshost::pack(buffers, at::Device(run().device));
    if (uses_buckets_) make_buckets();
  }

  void before_backward(const dsh_backward& backward) override {
    if (!uses_buckets_) return;
    buckets_.at(backward.pass)
        .send_when_ready(backward.last != 0 && backward.model_has_collectives == 0);
  }

  void reduce(int32_t pass, const at::Tensor& tally) override {
    if (uses_buckets_) buckets_.at(pass).send_the_rest(tally);
    dshost::Group::Work buffers;
    if (buffers_.defined()) buffers = group_.broadcast(buffers_);
    if (uses_buckets_) buckets_.at(pass).wait(tally);
    buffers.wait();
  }

  void after_no_update(int32_t pass) override {
    if (uses_buckets_) buckets_.at(pass).reset();
  }

  void make_buckets() {
    // Backward runs from the last layer to the first, and the root unit tends to hold the first.
    std::vector<Weight> expected(weights().rbegin(), weights().rend());
    std::ranges::stable_partition(
        expected, [](const Weight& weight) { return weight.unit != DSH_ROOT_UNIT; });
    std::map<int32_t, std::vector<at::Tensor>> by_pass;
    for (const Weight& weight : expected) {
      if (weight.pass != DSH_NO_PASS) by_pass[weight.pass].push_back(weight.tensor);
    }

    const auto limit = static_cast<int64_t>(host().option<double>("bucket-mb") * (1 << 20));
    for (const auto& [pass, parameters] : by_pass) {
      auto& buckets = buckets_.try_emplace(pass, group_, parameters, limit).first->second;
      for (size_t i = 0; i < parameters.size(); ++i) {
        dshost::on_gradient(parameters[i], [&buckets, i] { buckets.gradient_ready(i); });
      }
    }
  }

  dshost::Group group_;
  bool uses_buckets_;
  std::map<int32_t, ddp::Buckets> buckets_;
  at::Tensor buffers_;
};

}  // namespace

DSHOST_PLUGIN(Ddp, {
  "name": "ddp", "kind": "strategy",
  "help": "Data parallel: each rank holds the model, and gradients are summed during backward",
  "options": [
    {"name": "bucket-mb", "type": "float", "default": 8, "min": 1e-6, "max": 65536,
     "help": "The size in megabytes of the buckets in which gradients are all-reduced"}
  ]
});
