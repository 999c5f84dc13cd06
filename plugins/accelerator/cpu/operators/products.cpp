// mm, addmm and bmm.
#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <cpuid.h>

#include "common.hpp"
#include "onednn.hpp"

namespace cpu {
namespace {

using at::Tensor;

// Below this many multiplications, oneDNN's fixed cost outweighs its faster kernel.
constexpr int64_t kSmallestForOnednn = int64_t{32} * 32 * 32;
constexpr int64_t kSmallestForAThread = int64_t{64} * 64 * 64;

// Where the processor multiplies a 16-bit type itself, LibTorch is faster than any fp32 product.
// Elsewhere it is many times slower than widening the operands.
bool is_native(at::ScalarType type) {
  static const bool kHalf = [] {
    unsigned unused = 0;
    unsigned features = 0;
    return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
           (features & bit_AVX512FP16) != 0;
  }();
  return type == at::kHalf ? kHalf : __builtin_cpu_supports("avx512bf16") != 0;
}

// In fp32, with its rows or its columns consecutive and apart.
Tensor as_operand(const Tensor& given) {
  const Tensor tensor = widened(given);  // first, since it may change the strides
  const bool by_rows = tensor.stride(-1) == 1 && tensor.stride(-2) >= tensor.size(-1);
  const bool by_columns = tensor.stride(-2) == 1 && tensor.stride(-1) >= tensor.size(-2);
  return by_rows || by_columns ? tensor : empty_floats(tensor.sizes()).copy_(tensor);
}

// Into how many rows the threads' grid is cut, so that their parts are nearest to squares.
int64_t grid_rows(const Product& product, int64_t threads) {
  const auto edges = [&](int64_t rows) {
    return product.rows / rows + product.columns / (threads / rows);
  };
  int64_t best = 1;
  for (int64_t rows = 2; rows <= threads; ++rows) {
    if (threads % rows == 0 && edges(rows) < edges(best)) best = rows;
  }
  return best;
}

// The `index`th of `parts` ranges of whole cache lines.
std::pair<int64_t, int64_t> part_of(int64_t size, int64_t index, int64_t parts) {
  const int64_t lines = at::divup(size, 16);
  const int64_t first = lines * index / parts * 16;
  return {first, std::min(size, lines * (index + 1) / parts * 16) - first};
}

void multiply_on_threads(const Kernels& kernels, const Product& whole) {
  const int64_t worth = whole.rows * whole.columns * whole.depth / kSmallestForAThread;
  const int64_t threads =
      at::in_parallel_region() ? 1 : std::clamp<int64_t>(worth, 1, at::get_num_threads());
  const int64_t across = grid_rows(whole, threads);
  at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto [row, rows] = part_of(whole.rows, i % across, across);
      const auto [column, columns] = part_of(whole.columns, i / across, threads / across);
      if (rows <= 0 || columns <= 0) continue;
      kernels.multiply(
          {rows, columns, whole.depth, from(whole.left, row, 0), from(whole.right, 0, column),
           from(whole.addend, row, column), from(whole.result, row, column), whole.scale},
          scratch(kProductScratch));
    }
  });
}

class Products {
 public:
  explicit Products(Choice choice) : choice_(choice) {}

  [[nodiscard]] bool covers(const Tensor& left, const Tensor& right, int64_t dimensions) const {
    if (left.dim() != dimensions || right.dim() != dimensions || left.size(-1) != right.size(-2) ||
        (dimensions == 3 && left.size(0) != right.size(0)) || right.numel() == 0 ||
        left.scalar_type() != right.scalar_type()) {
      return false;
    }
    if (!is_float(left)) return is_16_bit(left) && !is_native(left.scalar_type());
    // LibTorch has a product with a vector, which needs no packing.
    if (left.size(-2) == 1 || right.size(-1) == 1) return false;
    return choice_.matmul == Matmul::kOwn ||
           left.size(-2) * left.size(-1) * right.size(-1) >= kSmallestForOnednn;
  }

  [[nodiscard]] bool covers(const Tensor& addend, const Tensor& left, const Tensor& right,
                            const at::Scalar& beta, const at::Scalar& alpha) const {
    return covers(left, right, 2) && addend.scalar_type() == left.scalar_type() &&
           !beta.isComplex() && !alpha.isComplex() && alpha.toDouble() != 0 &&
           at::is_expandable_to(addend.sizes(), {left.size(0), right.size(1)});
  }

  // Writes to `out` if it is given.
  [[nodiscard]] Tensor compute(const Tensor& left, const Tensor& right, const Tensor& out = {},
                               const Tensor& addend = {}, const at::Scalar& beta = 0,
                               const at::Scalar& alpha = 1) const {
    const Tensor result = is_float(out) ? out : empty_floats(shape_of(left, right));
    const Tensor wide_left = as_operand(left);
    const Tensor wide_right = as_operand(right);
    Product product{.rows = left.size(-2),
                    .columns = right.size(-1),
                    .depth = left.size(-1),
                    .left = input_of(wide_left),
                    .right = input_of(wide_right),
                    .result = output_of(result),
                    .scale = alpha.toFloat()};
    Tensor start;
    if (beta.toDouble() != 0) {
      start = beta.toDouble() == 1 ? widened(addend) : widened(addend).mul(beta);
      const auto stride = [&](int64_t from_end) {
        return start.dim() < from_end || start.size(-from_end) == 1 ? 0 : start.stride(-from_end);
      };
      product.addend = {start.const_data_ptr<float>(), stride(2), stride(1)};
    }

    if (left.dim() == 2) {
      multiply(choice_, product);
    } else {
      multiply_each(product, left.size(0), wide_left.stride(0), wide_right.stride(0));
    }
    if (!out.defined()) return as_type(result, left.scalar_type());
    return is_float(out) ? out : out.copy_(result);
  }

  // Whether `out` can be written as it is. Resizing, and its warnings, are LibTorch's.
  static bool fits(const Tensor& out, const Tensor& left, const Tensor& right) {
    return out.scalar_type() == left.scalar_type() && out.sizes().equals(shape_of(left, right)) &&
           out.is_contiguous() && !out.is_alias_of(left) && !out.is_alias_of(right);
  }

 private:
  static at::DimVector shape_of(const Tensor& left, const Tensor& right) {
    at::DimVector shape(left.sizes());
    shape.back() = right.size(-1);
    return shape;
  }

  void multiply_each(const Product& first, int64_t count, int64_t left_stride,
                     int64_t right_stride) const {
    // With fewer products than threads, the threads share each.
    const int64_t grain = count < at::get_num_threads() ? count : 1;
    at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        Product product = first;
        product.left.data += i * left_stride;
        product.right.data += i * right_stride;
        product.result.data += i * product.rows * product.columns;
        multiply(choice_, product);
      }
    });
  }

  Choice choice_;
};

}  // namespace

void multiply(Choice choice, const Product& product) {
  if (choice.matmul == Matmul::kOwn) {
    multiply_on_threads(*choice.kernels, product);
  } else {
    multiply_by_onednn(product);
  }
}

void replace_products(torch::Library& library, Choice choice) {
  const Products products(choice);
  library.impl("mm", [=](const Tensor& left, const Tensor& right) {
    return products.covers(left, right, 2) ? products.compute(left, right)
                                           : at::cpu::mm(left, right);
  });
  library.impl("bmm", [=](const Tensor& left, const Tensor& right) {
    return products.covers(left, right, 3) ? products.compute(left, right)
                                           : at::cpu::bmm(left, right);
  });
  library.impl("addmm", [=](const Tensor& addend, const Tensor& left, const Tensor& right,
                            const at::Scalar& beta, const at::Scalar& alpha) {
    return products.covers(addend, left, right, beta, alpha)
               ? products.compute(left, right, {}, addend, beta, alpha)
               : at::cpu::addmm(addend, left, right, beta, alpha);
  });

  // Exported models call these.
  library.impl("mm.out", [=](const Tensor& left, const Tensor& right, Tensor& out) -> Tensor& {
    if (!products.covers(left, right, 2) || !Products::fits(out, left, right)) {
      return at::cpu::mm_outf(left, right, out);
    }
    return out = products.compute(left, right, out);
  });
  library.impl("bmm.out", [=](const Tensor& left, const Tensor& right, Tensor& out) -> Tensor& {
    if (!products.covers(left, right, 3) || !Products::fits(out, left, right)) {
      return at::cpu::bmm_outf(left, right, out);
    }
    return out = products.compute(left, right, out);
  });
  library.impl("addmm.out",
               [=](const Tensor& addend, const Tensor& left, const Tensor& right,
                   const at::Scalar& beta, const at::Scalar& alpha, Tensor& out) -> Tensor& {
                 if (!products.covers(addend, left, right, beta, alpha) ||
                     !Products::fits(out, left, right) || out.is_alias_of(addend)) {
                   return at::cpu::addmm_outf(addend, left, right, beta, alpha, out);
                 }
                 return out = products.compute(left, right, out, addend, beta, alpha);
               });
}

}  // namespace cpu
