// The least that a program of one's own would do to have a model's weights.
#pragma once

#include <ATen/ops/empty.h>

#include <cstring>
#include <dshost/sdk/safetensors.hpp>
#include <map>

inline std::map<std::string, at::Tensor> read_weights(const std::filesystem::path& folder) {
  std::map<std::string, at::Tensor> weights;
  const dshost::safetensors::File file(folder / "model.safetensors");
  for (const auto& [name, stored] : file.tensors()) {
    const at::Tensor tensor = weights[name] = at::empty(stored.shape);
    std::memcpy(tensor.data_ptr(), stored.data.data(), stored.data.size());
  }
  return weights;
}
