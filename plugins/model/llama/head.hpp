// The output layer with its loss. Logits are a step's largest tensor, so they are made in chunks.
#pragma once

#include <torch/csrc/autograd/autograd.h>

#include "projection.hpp"
#include "rows.hpp"

namespace llama {

// visit(features, logits, targets) for each chunk of tokens. `table` is in the compute type.
template <class Visit>
void for_each_chunk(const at::Tensor& features, const at::Tensor& table, const at::Tensor& targets,
                    const Visit& visit) {
  const int64_t most_logits = int64_t{1} << (features.is_cpu() ? 24 : 29);
  const int64_t chunks = (features.size(0) * table.size(0) + most_logits - 1) / most_logits;
  const std::vector<at::Tensor> parts = features.to(table.scalar_type()).chunk(chunks);
  const std::vector<at::Tensor> wanted = targets.chunk(chunks);
  for (size_t i = 0; i < parts.size(); ++i) visit(parts[i], parts[i].mm(table.t()), wanted[i]);
}

inline bool has_fused_loss() {
  return c10::Dispatcher::singleton().findSchema({"dshost::_cross_entropy", ""}).has_value();
}

// CUDA's autocast would take the softmax in 16 bits. A fused kernel widens the logits as it reads.
inline at::Tensor summed_loss(const at::Tensor& logits, const at::Tensor& targets) {
  return at::cross_entropy_loss(has_fused_loss() ? logits : logits.to(at::kFloat), targets, {},
                                at::Reduction::Sum, kIgnored);
}

// It works out the gradients while each chunk's logits exist, and backward only scales them.
struct HeadLoss : torch::autograd::Function<HeadLoss> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& features,
                            const at::Tensor& weight, const at::Tensor& targets) {
    const at::Tensor table = weight.detach().to(compute_type(features));
    at::Tensor loss = features.new_zeros({}, at::kFloat);
    std::vector<at::Tensor> of_features;
    at::Tensor of_weight;
    // The loss scale comes only in backward, too late to keep a sum over tokens within fp16.
    const bool is_half = table.scalar_type() == at::kHalf;
    constexpr double kHeadroom = 256;
    for_each_chunk(features.detach(), table, targets,
                   [&](const at::Tensor& part, const at::Tensor& logits, const at::Tensor& wanted) {
                     const at::Tensor of_logits = differentiate(logits, wanted, loss);
                     of_features.push_back(of_logits.mm(table));
                     if (!weight.requires_grad()) return;
                     const at::Tensor term = of_logits.t().mm(is_half ? part / kHeadroom : part);
                     of_weight = of_weight.defined() ? of_weight.add_(term) : term.to(at::kFloat);
                   });
    if (is_half && of_weight.defined()) of_weight.mul_(kHeadroom);
    context->saved_data["features"] = at::cat(of_features);
    context->saved_data["weight"] = of_weight;
    return loss;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& incoming) {
    const auto scaled = [&](const char* name) {
      at::Tensor gradient = std::move(context->saved_data[name]).toTensor();
      return gradient.defined() ? gradient.to(at::kFloat).mul_(incoming[0]) : gradient;
    };
    return {scaled("features"), scaled("weight"), {}};
  }

 private:
  // Through autograd, so that an accelerator's fused cross-entropy does the work.
  static at::Tensor differentiate(const at::Tensor& logits, const at::Tensor& targets,
                                  at::Tensor& total) {
    const at::AutoGradMode recording(true);
    const at::Tensor loss = summed_loss(logits.requires_grad_(), targets);
    total = total + loss.detach();
    return torch::autograd::grad({loss}, {logits}).front();
  }
};

// Chunks cost several passes over the weight's gradient, and save little memory until the logits
// are large, since the fused loss writes their gradient over them.
inline at::Tensor training_loss(const at::Tensor& features, const at::Tensor& weight,
                                const at::Tensor& targets) {
  constexpr int64_t kMostBytesAtOnce = int64_t{2} << 30;
  const auto bytes = features.size(0) * weight.size(0) *
                     static_cast<int64_t>(at::elementSize(compute_type(features)));
  if (has_fused_loss() && weight.requires_grad() && bytes <= kMostBytesAtOnce) {
    return summed_loss(project(features, weight), targets);
  }
  return HeadLoss::apply(features, weight, targets);
}

struct Scores {
  at::Tensor loss;
  at::Tensor correct;
};

inline Scores score(const at::Tensor& features, const at::Tensor& weight,
                    const at::Tensor& targets) {
  Scores scores{features.new_zeros({}, at::kFloat), targets.new_zeros({})};
  for_each_chunk(features, weight.to(compute_type(features)), targets,
                 [&](const at::Tensor&, const at::Tensor& logits, const at::Tensor& wanted) {
                   scores.correct += logits.argmax(1).eq(wanted).sum();
                   scores.loss += summed_loss(logits, wanted);
                 });
  return scores;
}

}  // namespace llama
