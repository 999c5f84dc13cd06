// An embedding whose table is also the output layer. Autograd would fill a second gradient of the
// whole table with zeros, and add the two. This adds the looked-up rows to the first.
#include <ATen/ops/embedding_dense_backward.h>
#include <torch/csrc/autograd/custom_function.h>

#include <dshost/sdk/fused.hpp>

#include "common.hpp"

namespace gpu {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

void launch(const Tensor& table, const Tensor& rows, const Tensor& sorted_tokens,
            const Tensor& order, int64_t padding) {
  const c10::DeviceGuard guard(table.device());
  const Tensor parts = empty_beside(table, {kernels::row_sum_parts(order.numel()), table.size(1)});
  kernels::add_rows({.rows = address<float>(packed(rows)),
                     .tokens = address<int32_t>(sorted_tokens),
                     .order = address<int64_t>(order),
                     .count = order.numel(),
                     .width = static_cast<int>(table.size(1)),
                     .skipped = padding,
                     .table = address<float>(table),
                     .parts = address<float>(parts)});
}

bool may_overwrite(const Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1 && is_packed(tensor);
}

struct TiedEmbedding : torch::autograd::Function<TiedEmbedding> {
  static variable_list forward(AutogradContext* context, const Tensor& table, const Tensor& tokens,
                               int64_t padding) {
    context->set_materialize_grads(false);
    context->save_for_backward({tokens});
    context->saved_data["padding"] = padding;
    context->saved_data["vocabulary"] = table.size(0);
    return {at::embedding(table, tokens), table.detach()};
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    const Tensor& d_rows = incoming[0];
    const Tensor& d_table = incoming[1];
    if (!d_rows.defined()) return {d_table, {}, {}};
    const Tensor tokens = context->get_saved_variables()[0];
    const int64_t padding = context->saved_data["padding"].toInt();
    if (!d_table.defined() || at::GradMode::is_enabled()) {
      const Tensor own =
          at::embedding_dense_backward(d_rows, tokens, context->saved_data["vocabulary"].toInt(),
                                       padding, /*scale_grad_by_freq=*/false);
      return {d_table.defined() ? d_table + own : own, {}, {}};
    }
    // A radix sort takes half as many passes over 32 bits.
    const auto [sorted, order] =
        tokens.flatten().to(at::kInt).sort(/*stable=*/std::optional(true), /*dim=*/0);
    const Tensor sum =
        may_overwrite(d_table) ? d_table : d_table.clone(at::MemoryFormat::Contiguous);
    dispatch("dshost::_add_rows", launch, sum, d_rows, sorted, order, padding);
    return {sum, {}, {}};
  }
};

bool covers(const Tensor& table, const Tensor& tokens, int64_t padding, c10::DeviceType device) {
  return is_plain(table, device) && table.scalar_type() == at::kFloat && table.dim() == 2 &&
         table.size(0) <= INT32_MAX && table.size(1) <= INT32_MAX / 2 &&
         table.size(1) % kernels::kRowWidthStep == 0 && tokens.numel() > 0 && padding >= -1;
}

}  // namespace

void add_embedding(Libraries& libraries) {
  const c10::DeviceType device = libraries.device;
  libraries.define_launcher(
      "_add_rows(Tensor(a!) table, Tensor rows, Tensor sorted_tokens, Tensor order, int padding) "
      "-> ()",
      launch);
  libraries.own.def(
      "tied_embedding(Tensor(a) table, Tensor tokens, int padding) -> (Tensor, Tensor(a))",
      [device](const Tensor& table, const Tensor& tokens, int64_t padding) {
        if (!covers(table, tokens, padding, device)) {
          return dshost::fused::plain::tied_embedding(table, tokens, padding);
        }
        const variable_list outputs = TiedEmbedding::apply(table, tokens, padding);
        return std::tuple(outputs[0], outputs[1]);
      });
}

}  // namespace gpu
