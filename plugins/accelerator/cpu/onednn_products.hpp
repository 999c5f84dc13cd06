// fp32 matrix products through oneDNN, with the meaning of at::mm and at::addmm. Whatever oneDNN
// cannot take, bad operands included, goes to LibTorch's own kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace cpu {

at::Tensor onednn_mm(const at::Tensor& left, const at::Tensor& right);
at::Tensor onednn_addmm(const at::Tensor& addend, const at::Tensor& left, const at::Tensor& right,
                        const at::Scalar& beta, const at::Scalar& alpha);

// While the result lives, LibTorch calls these two, in forward and backward passes alike.
[[nodiscard]] std::shared_ptr<void> route_products_to_onednn();

}  // namespace cpu
