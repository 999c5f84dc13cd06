// Reads named tensors that may lie in several safetensors files, whole or in pieces.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace dshost::store {

struct TensorInfo {
  std::string dtype;
  std::vector<int64_t> shape;
};

class TensorSet {
 public:
  TensorSet() = default;
  // It holds on to `lock` for as long as it may read the files.
  explicit TensorSet(const std::vector<std::filesystem::path>& files,
                     std::shared_ptr<const void> lock = {});

  [[nodiscard]] const std::map<std::string, TensorInfo>& tensors() const;

  // Fills `target` from the element at `offset` on, touching only the pieces that it needs.
  void read(const std::string& name, int64_t offset, std::span<std::byte> target) const;

  // These tensors and some of another set's. `names` gives the new name for each of those.
  [[nodiscard]] TensorSet with(const TensorSet& other,
                               const std::map<std::string, std::string>& names) const;

 private:
  struct Index;
  std::shared_ptr<const Index> index_;  // null if there are no files
  std::shared_ptr<const void> lock_;
};

// The weights in a checkpoint (verified first), a run directory, a .safetensors file, or a Hugging
// Face folder or index. The model's own state is among them: see model_state.hpp.
TensorSet open_weights(const std::filesystem::path& path);

}  // namespace dshost::store
