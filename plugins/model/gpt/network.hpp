// GPT-2 (Radford et al., 2019), with the names and layouts of Hugging Face's GPT2LMHeadModel.
#pragma once

#include <torch/nn/modules/normalization.h>

#include <cmath>
#include <dshost/sdk/builder.hpp>
#include <dshost/sdk/fused.hpp>
#include <span>
#include <string>
#include <vector>

namespace gpt {

namespace fused = dshost::fused;

struct Shape {
  int64_t vocabulary;
  int64_t context;
  int64_t layers;
  int64_t width;
  int64_t heads;
  double dropout;

  // Forward and backward: 6 for each weight of a matrix product, and attention over `length`.
  [[nodiscard]] double flops_per_token(double length) const {
    return 6.0 * static_cast<double>((12 * layers * width + vocabulary) * width) +
           12.0 * static_cast<double>(layers * width) * length;
  }
};

// One block's keys and values of the tokens so far, kept while generating.
struct Cache {
  at::Tensor keys;
  at::Tensor values;
};

inline constexpr double kDeviation = 0.02;

inline at::Tensor normal_matrix(int64_t rows, int64_t columns, double deviation = kDeviation) {
  return at::empty({rows, columns}).normal_(0, deviation).requires_grad_();
}

inline fused::Normed add_norm(const torch::nn::LayerNorm& norm, const at::Tensor& stream,
                              const at::Tensor& branch = {}) {
  return fused::add_layer_norm(stream, branch, norm->weight, norm->bias, norm->options.eps());
}

// A linear layer whose weight is [in, out], as in Hugging Face's Conv1D.
class ProjectionImpl : public torch::nn::Module {
 public:
  ProjectionImpl(int64_t in, int64_t out, double deviation)
      : weight_(register_parameter("weight", normal_matrix(in, out, deviation))),
        bias_(register_parameter("bias", at::zeros(out))) {}

  at::Tensor forward(const at::Tensor& x) const {
    return fused::linear(x, weight_, bias_, fused::Layout::kInOut);
  }

  at::Tensor with_gelu(const at::Tensor& x) const {
    return fused::linear_gelu(x, weight_, bias_, fused::Layout::kInOut, "tanh");
  }

 private:
  at::Tensor weight_;
  at::Tensor bias_;
};
TORCH_MODULE(Projection);

class BlockImpl : public torch::nn::Module {
 public:
  explicit BlockImpl(const Shape& shape) : heads_(shape.heads), dropout_(shape.dropout) {
    const int64_t width = shape.width;
    // What adds to the residual stream starts smaller, so that its variance does not grow with
    // depth.
    const double residual = kDeviation / std::sqrt(2 * shape.layers);
    const torch::nn::LayerNormOptions norm({width});

    ln_1_ = register_module("ln_1", torch::nn::LayerNorm(norm));
    const auto attention = register_module("attn", std::make_shared<Module>());
    attention_in_ = attention->register_module("c_attn", Projection(width, 3 * width, kDeviation));
    attention_out_ = attention->register_module("c_proj", Projection(width, width, residual));
    ln_2_ = register_module("ln_2", torch::nn::LayerNorm(norm));
    const auto mlp = register_module("mlp", std::make_shared<Module>());
    mlp_in_ = mlp->register_module("c_fc", Projection(width, 4 * width, kDeviation));
    mlp_out_ = mlp->register_module("c_proj", Projection(4 * width, width, residual));
  }

  // `x` is [batch, length, width]. After a cache that holds anything, the length must be 1.
  at::Tensor forward(const at::Tensor& x, Cache* cache) {
    fused::Normed stream = add_norm(ln_1_, x);
    stream = add_norm(ln_2_, stream.sum,
                      drop(attention_out_(attend(attention_in_(stream.normed), cache))));
    return stream.sum + drop(mlp_out_(mlp_in_->with_gelu(stream.normed)));
  }

 private:
  at::Tensor drop(const at::Tensor& x) const { return at::dropout(x, dropout_, is_training()); }

  at::Tensor attend(const at::Tensor& packed, Cache* cache) const {
    const double dropout = is_training() ? dropout_ : 0;
    if (cache == nullptr) return fused::attention(packed, heads_, dropout, /*causal=*/true);
    std::vector<at::Tensor> parts = packed.chunk(3, 2);
    for (at::Tensor& part : parts) part = part.unflatten(2, {heads_, -1}).transpose(1, 2);
    Cache seen{.keys = parts[1], .values = parts[2]};
    const bool continues = cache->keys.defined();
    if (continues) {
      seen = {.keys = at::cat({cache->keys, seen.keys}, 2),
              .values = at::cat({cache->values, seen.values}, 2)};
    }
    *cache = seen;
    const at::Tensor mixed = at::scaled_dot_product_attention(
        parts[0], seen.keys, seen.values, /*attn_mask=*/{}, dropout, /*is_causal=*/!continues);
    return mixed.transpose(1, 2).flatten(2);
  }

  int64_t heads_;
  double dropout_;
  torch::nn::LayerNorm ln_1_{nullptr};
  Projection attention_in_{nullptr};
  Projection attention_out_{nullptr};
  torch::nn::LayerNorm ln_2_{nullptr};
  Projection mlp_in_{nullptr};
  Projection mlp_out_{nullptr};
};
TORCH_MODULE(Block);

class Network {
 public:
  Network(const Shape& shape, dshost::Builder& builder) : shape_(shape) {
    using dshost::Decay;
    tokens_ = builder.add_parameter("transformer.wte.weight",
                                    normal_matrix(shape.vocabulary, shape.width));
    builder.add_parameter("lm_head.weight", tokens_);
    positions_ =
        builder.add_parameter("transformer.wpe.weight", normal_matrix(shape.context, shape.width));
    int32_t layer = 0;
    while (layer < shape.layers) {
      const std::string name = "transformer.h." + std::to_string(layer++);
      blocks_.push_back(builder.unit(name, [&] { return Block(shape); },
                                     {.decay = Decay::kMatricesOnly, .layer = layer}));
    }
    ln_f_ = builder.add("transformer.ln_f",
                        torch::nn::LayerNorm(torch::nn::LayerNormOptions({shape.width})),
                        {.decay = Decay::kNone, .layer = layer + 1});
  }

  [[nodiscard]] const Shape& shape() const { return shape_; }

  // With a cache for each block, `tokens` follow those in the caches, and only the last has logits.
  at::Tensor logits(const dshost::Step& step, const at::Tensor& tokens,
                    std::span<Cache> caches = {}) {
    const int64_t seen = !caches.empty() && caches[0].keys.defined() ? caches[0].keys.size(2) : 0;
    auto [x, table] = fused::tied_embedding(tokens_, tokens);
    x = at::dropout(x + positions_.narrow(0, seen, tokens.size(1)), shape_.dropout,
                    step.training());
    for (size_t i = 0; i < blocks_.size(); ++i) {
      x = step.run(blocks_[i], x, caches.empty() ? nullptr : &caches[i]);
    }
    return at::linear(add_norm(ln_f_, caches.empty() ? x : x.select(1, -1)).normed, table);
  }

 private:
  Shape shape_;
  at::Tensor tokens_;
  at::Tensor positions_;
  std::vector<dshost::Unit<Block>> blocks_;
  torch::nn::LayerNorm ln_f_{nullptr};
};

}  // namespace gpt
