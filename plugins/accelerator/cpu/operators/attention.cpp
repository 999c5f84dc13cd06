// The kernel behind scaled_dot_product_attention, without a mask or dropout.
#include <ATen/core/Tensor.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>
#include <ATen/ops/empty_like.h>

#include <cmath>

#include "common.hpp"

namespace cpu {
namespace {

using at::Tensor;
using Mask = std::optional<Tensor>;

// Tensors are [batch, head, position, width].
bool covers(const Tensor& queries, const Tensor& keys, const Tensor& values, double dropout,
            const Mask& mask) {
  const auto is_plain = [&](const Tensor& tensor) {
    return tensor.scalar_type() == queries.scalar_type() && tensor.dim() == 4 &&
           tensor.numel() > 0 && tensor.stride(3) == 1;
  };
  return dropout == 0 && !(mask && mask->defined()) && (is_float(queries) || is_16_bit(queries)) &&
         is_plain(queries) && is_plain(keys) && is_plain(values) &&
         keys.sizes() == values.sizes() &&
         queries.sizes().slice(0, 2) == keys.sizes().slice(0, 2) && queries.size(3) == keys.size(3);
}

// With each position's heads side by side, as the layers around attention want them.
Tensor empty_by_position(const Tensor& like) {
  return empty_floats({like.size(0), like.size(2), like.size(1), like.size(3)}).transpose(1, 2);
}

struct Heads {
  Tensor queries;
  Tensor keys;
  Tensor values;
  Tensor mixed;
  Tensor log_sums;
  bool causal;
  std::optional<double> scale;

  [[nodiscard]] int64_t offset(const Tensor& tensor, int64_t head) const {
    return head / queries.size(1) * tensor.stride(0) + head % queries.size(1) * tensor.stride(1);
  }

  // visit(the head's number, the head, scratch space), on all threads.
  template <class Visit>
  void for_each(const Kernels& kernels, const Visit& visit) const {
    at::parallel_for(0, queries.size(0) * queries.size(1), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const Attention head{
            .query_count = queries.size(2),
            .key_count = keys.size(2),
            .width = queries.size(3),
            .causal = causal,
            .scale = static_cast<float>(scale.value_or(1 / std::sqrt(queries.size(3)))),
            .queries = input_of(queries, offset(queries, i)),
            .keys = input_of(keys, offset(keys, i)),
            .values = input_of(values, offset(values, i)),
            .mixed = output_of(mixed, offset(mixed, i)),
            .log_sums = {log_sums.mutable_data_ptr<float>() + offset(log_sums, i),
                         log_sums.stride(2), 1}};
        visit(i, head, scratch(kernels.attention_scratch(head)));
      }
    });
  }
};

std::tuple<Tensor, Tensor> forward(const Kernels& kernels, const Tensor& queries,
                                   const Tensor& keys, const Tensor& values, bool causal,
                                   std::optional<double> scale) {
  const Heads heads{
      .queries = widened(queries),
      .keys = widened(keys),
      .values = widened(values),
      .mixed = at::empty_like(queries, at::kFloat),
      .log_sums = empty_floats({queries.size(0), queries.size(2), queries.size(1)}).transpose(1, 2),
      .causal = causal,
      .scale = scale};
  heads.for_each(
      kernels, [&](int64_t, const Attention& head, float* space) { kernels.attend(head, space); });
  return {as_type(heads.mixed, queries.scalar_type()), heads.log_sums};
}

std::tuple<Tensor, Tensor, Tensor> backward(const Kernels& kernels, const Heads& heads,
                                            const Tensor& gradient) {
  const Tensor incoming = widened(gradient);
  const Tensor queries = empty_by_position(heads.queries);
  const Tensor keys = empty_by_position(heads.keys);
  const Tensor values = empty_by_position(heads.values);
  heads.for_each(kernels, [&](int64_t i, const Attention& head, float* space) {
    kernels.attend_backward(head,
                            {.mixed = input_of(incoming, heads.offset(incoming, i)),
                             .queries = output_of(queries, heads.offset(queries, i)),
                             .keys = output_of(keys, heads.offset(keys, i)),
                             .values = output_of(values, heads.offset(values, i))},
                            space);
  });
  const at::ScalarType type = gradient.scalar_type();
  return {as_type(queries, type), as_type(keys, type), as_type(values, type)};
}

// Rows that overlap, as after expand, may leave empty_like's result with its columns apart.
bool keeps_columns_together(const Tensor& queries) {
  return std::ranges::all_of(std::array{0, 1, 2}, [&](int i) {
    return queries.size(i) == 1 || queries.stride(i) >= queries.size(3);
  });
}

}  // namespace

void replace_attention(torch::Library& library, const Kernels& kernels) {
  library.impl(
      "_scaled_dot_product_flash_attention_for_cpu",
      [&kernels](const Tensor& queries, const Tensor& keys, const Tensor& values, double dropout,
                 bool causal, const Mask& mask, std::optional<double> scale) {
        // For one query, as in generating, copying the keys costs more than it saves.
        if (covers(queries, keys, values, dropout, mask) && queries.size(2) > 1 &&
            keeps_columns_together(queries)) {
          return forward(kernels, queries, keys, values, causal, scale);
        }
        return at::cpu::_scaled_dot_product_flash_attention_for_cpu(queries, keys, values, dropout,
                                                                    causal, mask, scale);
      });
  library.impl(
      "_scaled_dot_product_flash_attention_for_cpu_backward",
      [&kernels](const Tensor& gradient, const Tensor& queries, const Tensor& keys,
                 const Tensor& values, const Tensor& mixed, const Tensor& log_sums, double dropout,
                 bool causal, const Mask& mask, std::optional<double> scale) {
        if (covers(queries, keys, values, dropout, mask) && gradient.defined() &&
            gradient.scalar_type() == queries.scalar_type() &&
            gradient.sizes() == queries.sizes() && mixed.sizes() == queries.sizes() &&
            mixed.stride(3) == 1 && is_float(log_sums) &&
            log_sums.sizes() == queries.sizes().slice(0, 3)) {
          return backward(kernels,
                          {widened(queries), widened(keys), widened(values), widened(mixed),
                           log_sums, causal, scale},
                          gradient);
        }
        return at::cpu::_scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, queries, keys, values, mixed, log_sums, dropout, causal, mask, scale);
      });
}

}  // namespace cpu
