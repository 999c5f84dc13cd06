#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_cpu_dispatch.h>
#include <torch/library.h>

#include "operators.hpp"

namespace cpu {

void replace_products(torch::Library& library, Choice choice);
void replace_linear(torch::Library& autograd_library, Choice choice);
void replace_dot(torch::Library& library, const Kernels& kernels);
void replace_attention(torch::Library& library, const Kernels& kernels);
void replace_elementwise(torch::Library& library, const Kernels& kernels);
void replace_layers(torch::Library& library, const Kernels& kernels);

// On all of this rank's threads. The operands' rows or columns must be consecutive and apart.
void multiply(Choice choice, const Product& product);

// Fewer elements are not worth waking a thread for.
inline constexpr int64_t kGrain = 16384;

// This thread's, until it asks again.
float* scratch(int64_t floats);

inline bool is_float(const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kFloat && tensor.numel() > 0;
}

inline bool is_16_bit(const at::Tensor& tensor) {
  return tensor.defined() && c10::isReducedFloatingType(tensor.scalar_type()) &&
         tensor.element_size() == 2 && tensor.numel() > 0;
}

inline at::Tensor as_type(const at::Tensor& tensor, at::ScalarType type) {
  return tensor.scalar_type() == type ? tensor : tensor.to(type);
}

inline at::Tensor widened(const at::Tensor& tensor) { return as_type(tensor, at::kFloat); }

inline at::Tensor empty_floats(at::IntArrayRef shape, at::MemoryFormat format = {}) {
  return at::cpu::empty(shape, at::kFloat, format);
}

// The last two dimensions, from element `offset` on.
inline Input input_of(const at::Tensor& tensor, int64_t offset = 0) {
  return {tensor.const_data_ptr<float>() + offset, tensor.stride(-2), tensor.stride(-1)};
}

inline Output output_of(const at::Tensor& tensor, int64_t offset = 0) {
  return {tensor.mutable_data_ptr<float>() + offset, tensor.stride(-2), tensor.stride(-1)};
}

}  // namespace cpu
