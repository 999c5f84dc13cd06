// Llama (Touvron et al., 2023) and its relatives, with the names of Hugging Face's models.
#pragma once

#include <dshost/sdk/builder.hpp>
#include <memory>
#include <string>
#include <vector>

#include "attention.hpp"
#include "model_folder.hpp"

namespace llama {

namespace fused = dshost::fused;

// What all layers share in one pass over some tokens.
struct Pass {
  at::Tensor cosines;
  at::Tensor sines;
  std::shared_ptr<Attention> attention;
};

inline at::Tensor add_gain(const Maker& maker, torch::nn::Module& parent, const char* name,
                           int64_t size) {
  const auto norm = parent.register_module(name, std::make_shared<torch::nn::Module>());
  return maker.add(*norm, "weight", at::ones(size));
}

class LayerImpl : public torch::nn::Module {
 public:
  LayerImpl(const Config& config, const Maker& maker, int64_t number)
      : config_(&config), number_(number) {
    const auto add = [&](Module& parent, const char* name, int64_t in, int64_t out, bool has_bias) {
      return parent.register_module(name, Projection(maker, name, in, out, has_bias));
    };
    const int64_t width = config.width;
    const int64_t queries = config.heads * config.head_size;
    const int64_t keys = config.key_heads * config.head_size;
    first_gain_ = add_gain(maker, *this, "input_layernorm", width);
    Module& attention = *register_module("self_attn", std::make_shared<Module>());
    query_ = add(attention, "q_proj", width, queries, config.has_query_bias);
    key_ = add(attention, "k_proj", width, keys, config.has_query_bias);
    value_ = add(attention, "v_proj", width, keys, config.has_query_bias);
    output_ = add(attention, "o_proj", queries, width, config.has_output_bias);
    if (config.has_head_norms) {
      query_gain_ = add_gain(maker, attention, "q_norm", config.head_size);
      key_gain_ = add_gain(maker, attention, "k_norm", config.head_size);
    }
    second_gain_ = add_gain(maker, *this, "post_attention_layernorm", width);
    Module& mlp = *register_module("mlp", std::make_shared<Module>());
    gate_ = add(mlp, "gate_proj", width, config.inner_width, config.has_mlp_bias);
    up_ = add(mlp, "up_proj", width, config.inner_width, config.has_mlp_bias);
    down_ = add(mlp, "down_proj", config.inner_width, width, config.has_mlp_bias);
  }

  // `x` is [tokens, width].
  at::Tensor forward(const at::Tensor& x, const Pass& pass) {
    fused::Normed stream = fused::add_rms_norm(x, {}, first_gain_, config_->epsilon);
    stream = fused::add_rms_norm(stream.sum, output_(attend(stream.normed, pass)), second_gain_,
                                 config_->epsilon);
    const at::Tensor gate = gate_(stream.normed);
    return stream.sum + down_(fused::swiglu(gate, up_(stream.normed)));
  }

 private:
  at::Tensor attend(const at::Tensor& x, const Pass& pass) {
    const auto by_head = [&](Projection& projection) {
      return projection(x).unflatten(1, {-1, config_->head_size});
    };
    const auto placed = [&](at::Tensor heads, const at::Tensor& gain) {
      if (gain.defined()) {
        heads = fused::add_rms_norm(heads.to(at::kFloat), {}, gain, config_->epsilon).normed;
      }
      return fused::rotate(heads.unsqueeze(0), pass.cosines, pass.sines).squeeze(0);
    };
    const Heads heads{placed(by_head(query_), query_gain_), placed(by_head(key_), key_gain_),
                      by_head(value_)};
    const AttentionLayer layer{number_, config_->windows[number_],
                               is_training() ? config_->attention_dropout : 0};
    return pass.attention->attend(heads, layer).flatten(1).contiguous();
  }

  const Config* config_;
  int64_t number_;
  at::Tensor first_gain_;
  Projection query_{nullptr};
  Projection key_{nullptr};
  Projection value_{nullptr};
  Projection output_{nullptr};
  at::Tensor query_gain_;
  at::Tensor key_gain_;
  at::Tensor second_gain_;
  Projection gate_{nullptr};
  Projection up_{nullptr};
  Projection down_{nullptr};
};
TORCH_MODULE(Layer);

class Network {
 public:
  Network(const Config& config, const Maker& maker, dshost::Builder& builder, at::Device device)
      : config_(&config), frequencies_(at::tensor(config.rope.frequencies).to(device)) {
    const auto add = [&](const std::string& name, const at::Tensor& tensor, int32_t depth) {
      shapes_[name] = tensor.sizes().vec();
      return builder.add_parameter(name, tensor.requires_grad_(!maker.lora), options_at(depth));
    };
    embeddings_ = maker.matrix(config.vocabulary, config.width);
    if (config.padding_token && !maker.is_pretrained) embeddings_[*config.padding_token].zero_();
    add(kEmbeddings, embeddings_, 0);
    int32_t depth = 0;
    while (depth < config.layers) {
      const int64_t number = depth++;
      const std::string name = "model.layers." + std::to_string(number);
      layers_.push_back(
          builder.unit(name, [&] { return Layer(config, maker, number); }, options_at(depth)));
      for (const auto& each : layers_.back().module->named_parameters()) {
        shapes_[name + "." + each.key()] = each.value().sizes().vec();
      }
    }
    gain_ = add("model.norm.weight", at::ones(config.width), depth + 1);
    head_ = config.is_tied ? builder.add_parameter(kHead, embeddings_)
                           : add(kHead, maker.matrix(config.vocabulary, config.width), depth + 1);
  }

  // By name. A tied head is not among them.
  [[nodiscard]] const std::map<std::string, std::vector<int64_t>>& shapes() const {
    return shapes_;
  }
  [[nodiscard]] const at::Tensor& head() const { return head_; }
  [[nodiscard]] at::Device device() const { return frequencies_.device(); }

  struct Output {
    at::Tensor features;  // [tokens, width]
    at::Tensor head;      // the weight to train through
  };

  // `tokens` and `positions` are flat.
  Output run(const dshost::Step& step, const at::Tensor& tokens, const at::Tensor& positions,
             std::shared_ptr<Attention> attention) {
    const at::Tensor angles = positions.to(at::kFloat).unsqueeze(1) * frequencies_;
    const double amplitude = config_->rope.amplitude;
    const Pass pass{angles.cos() * amplitude, angles.sin() * amplitude, std::move(attention)};
    const int64_t padding = config_->padding_token.value_or(-1);
    auto [x, head] = config_->is_tied
                         ? fused::tied_embedding(embeddings_, tokens, padding)
                         : fused::Embedded{at::embedding(embeddings_, tokens, padding), head_};
    x = x.to(at::kFloat);
    for (dshost::Unit<Layer>& layer : layers_) x = step.run(layer, x, pass);
    return {fused::add_rms_norm(x, {}, gain_, config_->epsilon).normed, head};
  }

 private:
  static dshost::WeightOptions options_at(int32_t depth) {
    return {.decay = dshost::Decay::kMatricesOnly, .layer = depth};
  }

  const Config* config_;
  at::Tensor frequencies_;
  at::Tensor embeddings_;
  std::vector<dshost::Unit<Layer>> layers_;
  at::Tensor gain_;
  at::Tensor head_;
  std::map<std::string, std::vector<int64_t>> shapes_;
};

}  // namespace llama
