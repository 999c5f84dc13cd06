#include "onednn_products.hpp"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/empty_cpu_dispatch.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <torch/library.h>

#include "sgemm.hpp"

namespace cpu {
namespace {

// Below this many multiplications, oneDNN's fixed cost outweighs its faster kernel.
constexpr int64_t kSmallestProduct = int64_t{32} * 32 * 32;

bool is_plain_float(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat && !tensor.has_names();
}

bool suits_onednn(const at::Tensor& left, const at::Tensor& right) {
  return is_plain_float(left) && is_plain_float(right) && left.dim() == 2 && right.dim() == 2 &&
         left.size(1) == right.size(0) && left.numel() * right.size(1) >= kSmallestProduct;
}

// Copies `tensor` first unless its rows or its columns are consecutive and apart.
Matrix as_matrix(at::Tensor& tensor) {
  const bool by_rows = tensor.stride(1) == 1 && tensor.stride(0) >= tensor.size(1);
  const bool by_columns = tensor.stride(0) == 1 && tensor.stride(1) >= tensor.size(0);
  if (by_rows || by_columns) {
    return {tensor.const_data_ptr<float>(), tensor.stride(by_rows ? 0 : 1), !by_rows};
  }
  tensor = tensor.contiguous();
  return {tensor.const_data_ptr<float>(), tensor.size(1), false};
}

void multiply_into(const at::Tensor& result, at::Tensor left, at::Tensor right, float alpha,
                   float beta) {
  sgemm(result.size(0), result.size(1), left.size(1), alpha, as_matrix(left), as_matrix(right),
        beta, result.mutable_data_ptr<float>());
}

struct SilentWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

at::Tensor onednn_mm(const at::Tensor& left, const at::Tensor& right) {
  if (!suits_onednn(left, right)) return at::cpu::mm(left, right);
  at::Tensor result = at::cpu::empty({left.size(0), right.size(1)}, left.options());
  multiply_into(result, left, right, 1, 0);
  return result;
}

at::Tensor onednn_addmm(const at::Tensor& addend, const at::Tensor& left, const at::Tensor& right,
                        const at::Scalar& beta, const at::Scalar& alpha) {
  if (!suits_onednn(left, right) || !is_plain_float(addend) || alpha.equal(0) ||
      !at::is_expandable_to(addend.sizes(), {left.size(0), right.size(1)})) {
    return at::cpu::addmm(addend, left, right, beta, alpha);
  }
  at::Tensor result = at::cpu::empty({left.size(0), right.size(1)}, left.options());
  if (!beta.equal(0)) result.copy_(addend);
  multiply_into(result, left, right, alpha.toFloat(), beta.toFloat());
  return result;
}

std::shared_ptr<void> route_products_to_onednn() {
  // LibTorch warns when a kernel is replaced, which is the very purpose here.
  SilentWarnings silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto library = std::make_shared<torch::Library>(torch::Library::IMPL, "aten",
                                                  c10::DispatchKey::CPU, __FILE__, __LINE__);
  library->impl("mm", TORCH_FN(onednn_mm));
  library->impl("addmm", TORCH_FN(onednn_addmm));
  return library;
}

}  // namespace cpu
