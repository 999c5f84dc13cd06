// Hands gradients that were computed outside autograd to the strategy, by way of autograd.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>

#include "graph.hpp"

namespace exported {

// A loss term of zero. Its backward pass calls `compute` with the seed, and passes on the result as
// the parameters' gradients, which autograd then keeps without a copy.
//
// A compiled step runs forward and backward as one, and must know the seed, which holds fp16's loss
// scale. So all of it waits until the core asks for the backward pass.
class DeferredGradients {
 public:
  using Compute = std::function<Tensors(const at::Tensor& seed)>;

  explicit DeferredGradients(at::TensorList parameters);

  // Every step gets the same term: building one would slow a small model down.
  const at::Tensor& term(Compute compute);

 private:
  struct Function;
  struct Latest : torch::CustomClassHolder {
    Compute compute;
  };

  c10::intrusive_ptr<Latest> latest_ = c10::make_intrusive<Latest>();
  at::Tensor term_;
};

}  // namespace exported
