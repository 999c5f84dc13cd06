// Batch normalisation over the samples of all ranks, with the weights and names of PyTorch's.
#pragma once

#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/pimpl.h>

#include <array>
#include <dshost/sdk/group.hpp>
#include <dshost/sdk/model.hpp>
#include <limits>
#include <vector>

namespace dshost {

// A sum over ranks that autograd can pass through. `group` must outlive the backward pass.
struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  struct Saved : torch::CustomClassHolder {
    explicit Saved(const Group& group) : group(&group) {}
    const Group* group;
  };

  static at::Tensor sum(const Group& group, const at::Tensor& part) {
    at::Tensor total = part.clone(at::MemoryFormat::Contiguous);
    group.sum(total).wait();
    return total;
  }

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& part,
                            const Group* group) {
    context->saved_data["group"] = c10::IValue::make_capsule(c10::make_intrusive<Saved>(*group));
    return sum(*group, part);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto saved = context->saved_data["group"].toCapsule();
    // A rank whose loss is a mean over nothing must not pass its NaNs on. Infinities do go through,
    // and a rank with any other NaN still has it in its own gradients.
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    const at::Tensor part = gradients[0].nan_to_num(0, kInfinity, -kInfinity);
    return {sum(*static_cast<Saved&>(*saved).group, part), at::Tensor()};
  }
};

// Batch normalisation over one micro-batch of all ranks, for input of shape [samples, channels,
// ...]. Declare it as builder.add("norm", SyncBatchNorm(*this, channels)).
class SyncBatchNormImpl : public torch::nn::Module {
 public:
  SyncBatchNormImpl(Model& model, int64_t channels, double momentum = 0.1, double epsilon = 1e-5)
      : model_(&model),
        group_(model.host()),
        momentum_(momentum),
        epsilon_(epsilon),
        weight_(register_parameter("weight", torch::ones(channels))),
        bias_(register_parameter("bias", torch::zeros(channels))),
        mean_(register_buffer("running_mean", torch::zeros(channels))),
        variance_(register_buffer("running_var", torch::ones(channels))),
        batches_(register_buffer("num_batches_tracked", torch::zeros({}, at::kLong))) {
    model.traits().uses_collectives = 1;
  }

  at::Tensor forward(const at::Tensor& input) {
    if (is_training()) batches_.add_(1);
    if (is_training() && group_.size() > 1) return across_ranks(input);
    return at::batch_norm(input, weight_, bias_, mean_, variance_, is_training(), momentum_,
                          epsilon_, /*cudnn_enabled=*/true);
  }

 private:
  static constexpr std::array<int64_t, 2> kAllButChannels{0, 2};

  // Two passes, since the mean of squares less the squared mean cancels badly in fp32.
  at::Tensor across_ranks(const at::Tensor& input) {
    const int64_t channels = input.size(1);
    const at::Tensor values = input.to(at::kFloat).reshape({input.size(0), channels, -1});
    const double share = model_->in_filler() ? 0 : 1;

    const at::Tensor count_here = values.new_full({1}, values.size(0) * values.size(2));
    const at::Tensor totals =
        SumOverRanks::apply(at::cat({values.sum(kAllButChannels), count_here}) * share, &group_);
    const at::Tensor count = totals[channels].detach();
    const at::Tensor mean = totals.narrow(0, 0, channels) / count;
    const at::Tensor centred = values - mean.unsqueeze(1);
    const at::Tensor squares =
        SumOverRanks::apply(centred.square().sum(kAllButChannels) * share, &group_);

    mean_.lerp_(mean.detach(), momentum_);
    variance_.lerp_(squares.detach() / (count - 1).clamp_min(1), momentum_);
    const at::Tensor gain = weight_ * (squares / count + epsilon_).rsqrt();
    return (centred * gain.unsqueeze(1) + bias_.unsqueeze(1)).reshape_as(input).type_as(input);
  }

  const Model* model_;
  Group group_;
  double momentum_;
  double epsilon_;
  at::Tensor weight_;
  at::Tensor bias_;
  at::Tensor mean_;
  at::Tensor variance_;
  at::Tensor batches_;
};
TORCH_MODULE(SyncBatchNorm);

}  // namespace dshost
