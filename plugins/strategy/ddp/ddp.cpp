// Data parallelism: every rank holds the whole model, and gradients are summed.
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <dshost/sdk/strategy.hpp>
#include <map>
#include <memory>

#include "buckets.hpp"

namespace {

class GradientHook : public torch::autograd::PostAccumulateGradHook {
 public:
  GradientHook(ddp::Buckets& buckets, size_t index) : buckets_(&buckets), index_(index) {}
  void operator()(const at::Tensor& /*parameter*/) override { buckets_->gradient_ready(index_); }

 private:
  ddp::Buckets* buckets_;
  size_t index_;
};

class Ddp : public dshost::ReplicatedStrategy {
 public:
  explicit Ddp(dshost::Host host) : ReplicatedStrategy(host), group_(host) {}

 private:
  void start() override {
    if (group_.size() == 1) return;
    // The seed gives every rank the same weights, unless the model drew on something else.
    for (const Weight& weight : weights()) {
      const at::Tensor values = weight.tensor.variable_data();
      if (values.numel() > 0) group_.broadcast(values.view(-1).view(at::kByte)).wait();
    }
    pack_buffers();
    make_buckets();
  }

  void before_backward(int32_t pass, bool last) override {
    if (group_.size() > 1) buckets_.at(pass).before_backward(last);
  }

  void reduce(int32_t pass, const at::Tensor& tally) override {
    if (group_.size() == 1) return;
    buckets_.at(pass).reduce(tally);
    if (buffers_.defined()) group_.broadcast(buffers_).wait();
  }

  // With all buffers in one block, a single broadcast keeps them in step, and nothing is copied.
  void pack_buffers() {
    int64_t bytes = 0;
    for (const Weight& weight : weights()) {
      if (weight.is_buffer) bytes += ddp::aligned_bytes(weight.tensor);
    }
    if (bytes == 0) return;

    buffers_ = weights().front().tensor.detach().new_zeros({bytes}, at::kByte);
    int64_t offset = 0;
    for (const Weight& weight : weights()) {
      if (!weight.is_buffer) continue;
      const at::Tensor& buffer = weight.tensor;
      const at::Tensor place = buffers_.narrow(0, offset, static_cast<int64_t>(buffer.nbytes()));
      buffer.set_data(place.view(buffer.scalar_type()).view_as(buffer).copy_(buffer));
      offset += ddp::aligned_bytes(buffer);
    }
  }

  void make_buckets() {
    // Backward runs from the last layer to the first, and the root unit tends to hold the first.
    std::vector<Weight> expected(weights().rbegin(), weights().rend());
    std::stable_partition(expected.begin(), expected.end(),
                          [](const Weight& weight) { return weight.unit != DSH_ROOT_UNIT; });
    std::map<int32_t, std::vector<at::Tensor>> by_pass;
    for (const Weight& weight : expected) {
      if (weight.pass != DSH_NO_PASS) by_pass[weight.pass].push_back(weight.tensor);
    }

    const auto limit = static_cast<int64_t>(host().option<double>("bucket-mb") * (1 << 20));
    for (const auto& [pass, parameters] : by_pass) {
      auto& buckets = buckets_.try_emplace(pass, group_, parameters, limit).first->second;
      for (size_t i = 0; i < parameters.size(); ++i) {
        torch::autograd::impl::set_post_acc_grad_hooks(parameters[i],
                                                       std::make_unique<GradientHook>(buckets, i));
      }
    }
  }

  dshost::Group group_;
  std::map<int32_t, ddp::Buckets> buckets_;
  at::Tensor buffers_;
};

}  // namespace

DSHOST_PLUGIN(Ddp, {
  "name": "ddp", "kind": "strategy",
  "help": "Data parallel: each rank holds the model, and gradients are summed during backward",
  "options": [
    {"name": "bucket-mb", "type": "float", "default": 8, "min": 1e-6, "max": 65536,
     "help": "Gradients are sent as soon as this many megabytes are ready"}
  ]
});
