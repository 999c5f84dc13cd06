// The model's weights to and from safetensors. Functions that take the network are collective.
#pragma once

#include <filesystem>
#include <string>

#include "core/loop/network.hpp"
#include "core/store/tensor_set.hpp"

namespace dshost {

// `origin` names the source in messages. Weights that only one side has, or that differ in shape,
// are an error unless `partial`.
void load_weights(const Context& context, const Network& network, const store::TensorSet& source,
                  const std::string& origin, bool partial);

// Throws if `copy`, the CPU copy of all or part of the weight, must not be published.
void refuse_non_finite(const Weight& weight, const at::Tensor& copy);

// Applies --init-from, if it is set.
void load_initial_weights(Context& context, const Network& network);

// Rank 0 writes them, holding one whole tensor at a time.
void export_weights(const Context& context, const Network& network,
                    const std::filesystem::path& path);

// Of names and bytes, whatever the strategy.
std::string hash_weights(const Network& network);

}  // namespace dshost
