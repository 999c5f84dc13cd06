#include "core/model/weight_casts.hpp"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <optional>
#include <stdexcept>

namespace dshost {
namespace {

thread_local bool active = false;

// The trained weight of which `tensor` is an unchanged 16-bit copy, or a view of one.
at::Tensor weight_behind(const at::Tensor& tensor) {
  if (!at::isReducedFloatingType(tensor.scalar_type())) return {};
  const at::Tensor copy = tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
  const auto& node = copy.grad_fn();
  if (!node || copy._version() != 0 || node->name() != "ToCopyBackward0") return {};
  const auto* leaf =
      dynamic_cast<torch::autograd::AccumulateGrad*>(node->next_edge(0).function.get());
  if (leaf == nullptr) return {};
  const at::Tensor& weight = leaf->variable;
  const bool only_the_type_differs = weight.device() == copy.device() && weight.is_contiguous() &&
                                     copy.is_contiguous() && copy.dtype() == tensor.dtype();
  return only_the_type_differs ? weight : at::Tensor();
}

class Recast : public torch::autograd::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override {
    const at::Tensor weight = weight_behind(tensor);
    if (weight.defined()) {
      cast_ = {tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec(),
               tensor.storage_offset()};
    }
    kept_ = (weight.defined() ? weight : tensor).tensor_data();
    version_ = kept_._version();
  }

  at::Tensor call_unpack_hook() override {
    // Autograd leaves this check out for tensors that have hooks.
    if (kept_._version() != version_) {
      throw std::runtime_error(c10::str("a tensor of shape ", kept_.sizes(),
                                        " that backward needs was changed in place"));
    }
    if (!cast_) return kept_;
    return kept_.to(cast_->type).as_strided(cast_->sizes, cast_->strides, cast_->offset);
  }

 private:
  struct Cast {
    at::ScalarType type;
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    int64_t offset;
  };

  at::Tensor kept_;
  int64_t version_ = 0;
  std::optional<Cast> cast_;
};

}  // namespace

WeightCasts::WeightCasts() { active = true; }

WeightCasts::~WeightCasts() { active = false; }

std::unique_ptr<torch::autograd::SavedVariableHooks> WeightCasts::hooks() {
  return active ? std::make_unique<Recast>() : nullptr;
}

}  // namespace dshost
