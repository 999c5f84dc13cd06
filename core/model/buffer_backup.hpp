// Copies of the model's buffers, to undo a forward pass that must leave no trace.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "core/model/model_weights.hpp"

namespace dshost {

class BufferBackup {
 public:
  // Of one unit, or of all.
  explicit BufferBackup(const ModelWeights& weights, std::optional<int32_t> unit = std::nullopt) {
    for (const Weight& weight : weights.all()) {
      if (!weight.is(DSH_WEIGHT_BUFFER) || (unit && weight.unit != *unit)) continue;
      buffers_.emplace_back(weight.tensor.variable_data(), weight.tensor.detach().clone());
    }
  }

  void restore() const {
    for (const auto& [buffer, copy] : buffers_) buffer.copy_(copy);
  }

  // `flag` is a scalar on the device.
  void restore_if(const at::Tensor& flag) const {
    if (buffers_.empty()) return;
    const at::Tensor condition = flag.ne(0);
    for (const auto& [buffer, copy] : buffers_) buffer.copy_(copy.where(condition, buffer));
  }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_;
};

}  // namespace dshost
