// A model's own state, such as its vocabulary, travels as further tensors among its weights.
#pragma once

#include <string_view>

#include "core/store/checkpoint.hpp"

namespace dshost::store {

// What a checkpoint's section `state` puts before the model's keys, and what a set of weights does.
inline constexpr std::string_view kModelScopePrefix = "model/";
inline constexpr std::string_view kModelStatePrefix = "dshost.state/";

// That version kept a model's slices among the state that now goes with its weights.
inline bool is_from_1_0(const Checkpoint& checkpoint) {
  return !checkpoint.info().loop.contains("course");
}

bool has_model_state(const TensorSet& weights);

// `weights` with the model's state from the checkpoint.
TensorSet with_model_state(const TensorSet& weights, const Checkpoint& checkpoint);

inline TensorSet weights_and_state(const Checkpoint& checkpoint) {
  return with_model_state(checkpoint.section("model"), checkpoint);
}

}  // namespace dshost::store
