// What strategies do with gradients, whichever way they share them.
#pragma once

#include <dshost/strategy.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <dshost/sdk/tensor.hpp>
#include <functional>
#include <memory>
#include <utility>

namespace dshost {

// Calls `ready` each time that autograd has added to the parameter's gradient. One a parameter.
inline void on_gradient(const at::Tensor& parameter, std::function<void()> ready) {
  struct Hook : torch::autograd::PostAccumulateGradHook {
    explicit Hook(std::function<void()> ready) : ready(std::move(ready)) {}
    void operator()(const at::Tensor& parameter) override {
      if (parameter.grad().defined()) ready();
    }
    std::function<void()> ready;
  };
  torch::autograd::impl::set_post_acc_grad_hooks(parameter,
                                                 std::make_unique<Hook>(std::move(ready)));
}

// Makes `place` the parameter's gradient, so that later backward passes add straight into it.
inline void move_gradient_to(const at::Tensor& parameter, const at::Tensor& place) {
  at::Tensor& gradient = parameter.mutable_grad();
  if (gradient.is_same(place)) return;
  place.copy_(gradient.is_sparse() ? gradient.to_dense() : gradient);
  gradient = place;
}

// A sum of squares of gradients. On a GPU it is read once, at the end.
class SquaredNorm {
 public:
  void add(const dsh_slice& slice) {
    if (slice.gradient == nullptr) return;
    // On the CPU, dot is several times as fast as norm.
    const at::Tensor flat = borrow(slice.gradient).view(-1);
    const at::Tensor part = flat.dot(flat);
    if (part.is_cpu()) {
      on_cpu_ += *part.const_data_ptr<float>();
    } else {
      on_device_ = on_device_.defined() ? on_device_.add_(part) : part;
    }
  }

  [[nodiscard]] double read() const {
    return on_device_.defined() ? on_cpu_ + on_device_.item<double>() : on_cpu_;
  }

 private:
  double on_cpu_ = 0;
  at::Tensor on_device_;
};

}  // namespace dshost
