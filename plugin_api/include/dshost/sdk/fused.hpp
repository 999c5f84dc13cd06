// Layers for which ATen has no single operator. Each is a few fused kernels if the accelerator has
// them, and ATen's operators otherwise, so a model that calls these runs anywhere.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>

#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

namespace dshost::fused {

// The same layers in ATen's operators, with the signatures of the `dshost::` ones. An accelerator
// leaves to these whatever its kernels do not cover.
namespace plain {

inline std::tuple<at::Tensor, at::Tensor> add_norm(const at::Tensor& stream,
                                                   const std::optional<at::Tensor>& branch,
                                                   const at::Tensor& gain,
                                                   const std::optional<at::Tensor>& bias,
                                                   double epsilon, bool centred) {
  const at::Tensor sum = branch && branch->defined() ? stream + *branch : stream;
  return {sum, centred ? at::layer_norm(sum, sum.size(-1), gain, bias, epsilon)
                       : at::rms_norm(sum, sum.size(-1), gain, epsilon)};
}

inline at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, bool inputs_first,
                         std::optional<std::string_view> gelu) {
  at::Tensor output;
  if (!inputs_first) {
    output = at::linear(input, weight, bias);
  } else if (bias && bias->defined()) {
    at::DimVector shape(input.sizes());
    const at::Tensor rows = input.dim() == 1 ? input.unsqueeze(0) : input.flatten(0, -2);
    shape.back() = weight.size(-1);
    output = at::addmm(*bias, rows, weight).view(shape);
  } else {
    output = input.matmul(weight);
  }
  return gelu ? at::gelu(output, *gelu) : output;
}

inline at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& value) {
  return at::silu(gate) * value;
}

inline at::Tensor rotate(const at::Tensor& input, const at::Tensor& cosines,
                         const at::Tensor& sines) {
  TORCH_CHECK(input.dim() == 4 && input.size(3) % 2 == 0,
              "rotate needs [batch, length, heads, size] with an even size, not ", input.sizes());
  const std::vector<at::Tensor> halves = input.chunk(2, 3);
  const at::Tensor cosine = cosines.unsqueeze(-2);
  const at::Tensor sine = sines.unsqueeze(-2);
  return at::cat({halves[0] * cosine - halves[1] * sine, halves[1] * cosine + halves[0] * sine}, 3)
      .to(input.scalar_type());
}

inline at::Tensor attention(const at::Tensor& packed, int64_t heads, double dropout, bool causal) {
  std::vector<at::Tensor> parts = packed.chunk(3, 2);
  for (at::Tensor& part : parts) part = part.unflatten(2, {heads, -1}).transpose(1, 2);
  return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], /*attn_mask=*/{}, dropout,
                                          causal)
      .transpose(1, 2)
      .flatten(2);
}

inline std::tuple<at::Tensor, at::Tensor> tied_embedding(const at::Tensor& table,
                                                         const at::Tensor& tokens,
                                                         int64_t padding) {
  return {at::embedding(table, tokens, padding), table};
}

// Calls the operator of that name if there is one. It is looked up each time, because an
// accelerator's operators go when it does.
template <class Function, class... Arguments>
auto unless_defined(const char* name, Function& function, const Arguments&... arguments) {
  const auto found = c10::Dispatcher::singleton().findSchema({name, ""});
  return found ? found->typed<Function>().call(arguments...) : function(arguments...);
}

}  // namespace plain

struct Normed {
  // The residual stream. Go on with this one even if there was no branch: backward can then add its
  // gradient inside the norm's kernel. Do not change it in place.
  at::Tensor sum;
  // For a matrix multiplication. Under autocast it may already have autocast's dtype.
  at::Tensor normed;
};

// LayerNorm over the last dimension of stream + branch. `branch` and `bias` may be undefined.
inline Normed add_layer_norm(const at::Tensor& stream, const at::Tensor& branch,
                             const at::Tensor& gain, const at::Tensor& bias, double epsilon) {
  auto [sum, normed] = plain::unless_defined("dshost::add_norm", plain::add_norm, stream, branch,
                                             gain, bias, epsilon, /*centred=*/true);
  return {std::move(sum), std::move(normed)};
}

// The same with RMSNorm.
inline Normed add_rms_norm(const at::Tensor& stream, const at::Tensor& branch,
                           const at::Tensor& gain, double epsilon) {
  auto [sum, normed] = plain::unless_defined("dshost::add_norm", plain::add_norm, stream, branch,
                                             gain, std::nullopt, epsilon, /*centred=*/false);
  return {std::move(sum), std::move(normed)};
}

enum class Layout : uint8_t {
  kOutIn,  // as torch.nn.Linear
  kInOut   // as Hugging Face's Conv1D
};

// A linear layer. `bias` may be undefined.
inline at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                         Layout layout = Layout::kOutIn) {
  return plain::unless_defined("dshost::linear", plain::linear, input, weight, bias,
                               layout == Layout::kInOut, std::nullopt);
}

// The same followed by GELU. `approximate` is "none" or "tanh", as for at::gelu.
inline at::Tensor linear_gelu(const at::Tensor& input, const at::Tensor& weight,
                              const at::Tensor& bias, Layout layout = Layout::kOutIn,
                              std::string_view approximate = "none") {
  return plain::unless_defined("dshost::linear", plain::linear, input, weight, bias,
                               layout == Layout::kInOut, approximate);
}

struct Embedded {
  at::Tensor rows;
  // For the output layer. Backward can then add the rows' gradient to the output layer's in place.
  at::Tensor table;
};

// An embedding whose table is also the output layer's weight. `padding` is as for at::embedding.
inline Embedded tied_embedding(const at::Tensor& table, const at::Tensor& tokens,
                               int64_t padding = -1) {
  auto [rows, tied] = plain::unless_defined("dshost::tied_embedding", plain::tied_embedding, table,
                                            tokens, padding);
  return {std::move(rows), std::move(tied)};
}

// silu(gate) * value.
inline at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& value) {
  return plain::unless_defined("dshost::swiglu", plain::swiglu, gate, value);
}

// Rotary positions as in Llama, where a head's first half pairs with its second. `input` is
// [batch, length, heads, size], and `cosines` and `sines` are [length, size / 2].
inline at::Tensor rotate(const at::Tensor& input, const at::Tensor& cosines,
                         const at::Tensor& sines) {
  return plain::unless_defined("dshost::rotate", plain::rotate, input, cosines, sines);
}

// `packed` is [batch, length, 3 * width]: queries, keys and values. Returns [batch, length, width].
inline at::Tensor attention(const at::Tensor& packed, int64_t heads, double dropout, bool causal) {
  return plain::unless_defined("dshost::packed_attention", plain::attention, packed, heads, dropout,
                               causal);
}

}  // namespace dshost::fused
