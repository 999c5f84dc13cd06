// The model's weights to and from safetensors. Functions that take the weights are collective.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "core/model/model_weights.hpp"
#include "core/store/tensor_set.hpp"
#include "core/store/tensor_writer.hpp"

namespace dshost {

// `origin` names the source in messages. Weights that only one side has, or that differ in shape,
// are an error unless `partial`.
void load_weights(const Ranks& ranks, const ModelWeights& weights, const store::TensorSet& source,
                  const std::string& origin, bool partial);

// False for a weight that the model reads from its own files at every start.
bool is_saved(const ModelWeights& weights, const Weight& weight);

// Adds the hash of those weights, which `load_weights` compares, to the pieces of the others.
void name_unsaved_weights(const ModelWeights& weights, std::vector<store::Piece>& pieces);

// For a model that offers dshost/pretrained.h. If `saved_ones_follow`, it reads only the others.
void load_pretrained_weights(const Ranks& ranks, Events& events, ModelWeights& weights,
                             bool saved_ones_follow);

// Throws if `copy`, the CPU copy of all or part of the weight, must not be published.
void refuse_non_finite(const Weight& weight, const at::Tensor& copy);

// Rank 0 writes them with the model's own `state`, holding one whole tensor at a time.
void export_weights(const Ranks& ranks, const ModelWeights& weights,
                    std::vector<store::Piece> state, const std::filesystem::path& path,
                    const nlohmann::json& settings);

// Of names and bytes, whatever the strategy.
std::string hash_weights(const ModelWeights& weights);

}  // namespace dshost
