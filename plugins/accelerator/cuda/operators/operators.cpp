#include "operators.hpp"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>

#include "common.hpp"

namespace gpu {
namespace {

using c10::DispatchKey;

struct SilentWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

torch::Library replacements(DispatchKey key) {
  return {torch::Library::IMPL, "aten", key, __FILE__, __LINE__};
}

}  // namespace

Libraries::Libraries(c10::DeviceType device)
    : device(device),
      own(torch::Library::FRAGMENT, "dshost", std::nullopt, __FILE__, __LINE__),
      backend(replacements(device == at::kCUDA ? DispatchKey::CUDA : DispatchKey::CPU)),
      autograd(
          replacements(device == at::kCUDA ? DispatchKey::AutogradCUDA : DispatchKey::AutogradCPU)),
      autocast(replacements(device == at::kCUDA ? DispatchKey::AutocastCUDA
                                                : DispatchKey::AutocastCPU)) {}

bool is_plain(const Tensor& tensor, c10::DeviceType device) {
  if (!tensor.defined() || tensor.device().type() != device) return false;
  const at::ScalarType type = tensor.scalar_type();
  return (type == at::kFloat || type == at::kBFloat16 || type == at::kHalf) &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.has_storage() &&
         !at::isTensorSubclassLike(tensor) && !tensor.is_neg() && !tensor._is_zerotensor() &&
         tensor.numel() > 0 && !tensor._fw_grad(0).defined();
}

bool is_plain_beside(const Tensor& tensor, const Tensor& other) {
  return is_plain(tensor, other.device().type()) && tensor.device() == other.device();
}

bool is_packed(const Tensor& tensor) {
  return tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

Tensor packed(const Tensor& tensor) {
  return !tensor.defined() || is_packed(tensor) ? tensor
                                                : tensor.clone(at::MemoryFormat::Contiguous);
}

Type type_of(at::ScalarType type) {
  if (type == at::kFloat) return Type::kFloat;
  TORCH_CHECK(type == at::kBFloat16 || type == at::kHalf, "no fused kernel takes ", type);
  return type == at::kBFloat16 ? Type::kBf16 : Type::kHalf;
}

std::optional<Activation> gelu_named(std::string_view form) {
  if (form == "none") return Activation::kGelu;
  if (form == "tanh") return Activation::kGeluTanh;
  return std::nullopt;
}

std::optional<at::ScalarType> autocast_type(c10::DeviceType device) {
  if (!at::autocast::is_autocast_enabled(device)) return std::nullopt;
  return at::autocast::get_autocast_dtype(device);
}

Tensor empty_beside(const Tensor& other, at::IntArrayRef shape, at::ScalarType type) {
  return at::empty(shape, at::TensorOptions(other.device()).dtype(type));
}

std::shared_ptr<void> replace_operators(c10::DeviceType device) {
  TORCH_CHECK(device == at::kCUDA || device == at::kCPU, "no fused kernels run on ", device);
  // LibTorch warns when a kernel is replaced, which is the very purpose here.
  SilentWarnings silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  const auto libraries = std::make_shared<Libraries>(device);
  add_cross_entropy(*libraries);
  add_elementwise(*libraries);
  add_embedding(*libraries);
  add_linear(*libraries);
  add_norms(*libraries);
  add_optimizer(*libraries);
  return libraries;
}

}  // namespace gpu
