// dot, which every step uses for the gradient's norm.
#include <ATen/core/Tensor.h>
#include <ATen/ops/dot_cpu_dispatch.h>

#include <numeric>

#include "common.hpp"

namespace cpu {
namespace {

using at::Tensor;

bool is_vector(const Tensor& tensor) {
  return is_float(tensor) && tensor.dim() == 1 && tensor.is_contiguous() &&
         !tensor._is_zerotensor();
}

// In parts of a fixed size, so that the number of threads does not change how it rounds.
Tensor dot(const Kernels& kernels, const Tensor& left, const Tensor& right) {
  const int64_t size = left.numel();
  c10::SmallVector<float, 64> parts(at::divup(size, kGrain));
  at::parallel_for(0, std::ssize(parts), 4, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t first = part * kGrain;
      parts[part] =
          kernels.dot(left.const_data_ptr<float>() + first, right.const_data_ptr<float>() + first,
                      std::min(kGrain, size - first));
    }
  });
  const Tensor sum = empty_floats({});
  *sum.mutable_data_ptr<float>() =
      static_cast<float>(std::accumulate(parts.begin(), parts.end(), 0.0));
  return sum;
}

}  // namespace

void replace_dot(torch::Library& library, const Kernels& kernels) {
  library.impl("dot", [&kernels](const Tensor& left, const Tensor& right) {
    const bool covered = is_vector(left) && is_vector(right) && left.numel() == right.numel();
    return covered ? dot(kernels, left, right) : at::cpu::dot(left, right);
  });
}

}  // namespace cpu
