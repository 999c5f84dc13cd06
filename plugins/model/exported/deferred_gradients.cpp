#include "deferred_gradients.hpp"

#include <torch/csrc/autograd/custom_function.h>

namespace exported {

struct DeferredGradients::Function : torch::autograd::Function<Function> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList parameters,
                            const c10::intrusive_ptr<Latest>& latest) {
    context->saved_data["latest"] = c10::IValue::make_capsule(latest);
    return parameters.front().new_zeros({});
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& seeds) {
    const auto latest = context->saved_data["latest"].toCapsule();
    Tensors gradients = dynamic_cast<Latest&>(*latest).compute(seeds.front());
    gradients.emplace_back();  // for `latest`
    return gradients;
  }
};

DeferredGradients::DeferredGradients(at::TensorList parameters)
    : term_(Function::apply(parameters, latest_)) {}

const at::Tensor& DeferredGradients::term(Compute compute) {
  latest_->compute = std::move(compute);
  return term_;
}

}  // namespace exported
