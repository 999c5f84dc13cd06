#include "core/store/model_state.hpp"

#include <algorithm>

namespace dshost::store {
namespace {

// put_slice saves KEY/WEIGHT in the weight's shape. Such state serves training alone.
bool is_slice_state(const std::string& key, const TensorInfo& info, const TensorSet& weights) {
  for (size_t slash = 0; (slash = key.find('/', slash + 1)) != std::string::npos;) {
    const auto weight = weights.tensors().find(key.substr(slash + 1));
    if (weight != weights.tensors().end() && weight->second.shape == info.shape) return true;
  }
  return false;
}

}  // namespace

bool has_model_state(const TensorSet& weights) {
  return std::ranges::any_of(weights.tensors(), [](const auto& tensor) {
    return tensor.first.starts_with(kModelStatePrefix);
  });
}

TensorSet with_model_state(const TensorSet& weights, const Checkpoint& checkpoint) {
  const TensorSet state = checkpoint.section("state");
  std::map<std::string, std::string> names;
  for (const auto& [name, info] : state.tensors()) {
    if (!name.starts_with(kModelScopePrefix)) continue;
    const std::string key = name.substr(kModelScopePrefix.size());
    if (is_from_1_0(checkpoint) && is_slice_state(key, info, weights)) continue;
    names[name] = std::string(kModelStatePrefix) + key;
  }
  return weights.with(state, names);
}

}  // namespace dshost::store
