// Hands gradients that were computed outside autograd to the strategy, by way of autograd.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <functional>

#include "graph.hpp"

namespace exported {

// A loss term of zero. Its backward pass calls `compute` with the seed, and passes on the result as
// the parameters' gradients, which autograd then keeps without a copy.
//
// A compiled step runs forward and backward as one, and must know the seed, which holds fp16's loss
// scale. So all of it waits until the core asks for the backward pass.
struct DeferredGradients : torch::autograd::Function<DeferredGradients> {
  struct Compute : torch::CustomClassHolder {
    explicit Compute(std::function<Tensors(const at::Tensor& seed)> body) : body(std::move(body)) {}
    std::function<Tensors(const at::Tensor& seed)> body;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList parameters,
                            const c10::intrusive_ptr<Compute>& compute) {
    context->saved_data["compute"] = c10::IValue::make_capsule(compute);
    return parameters.front().new_zeros({});
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& seeds) {
    const auto compute = context->saved_data["compute"].toCapsule();
    Tensors gradients = dynamic_cast<Compute&>(*compute).body(seeds.front());
    gradients.emplace_back();  // for `compute`
    return gradients;
  }
};

}  // namespace exported
