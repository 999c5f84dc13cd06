// The 16-bit copies of weights that the optimizer keeps up to date, so that no step casts them.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <unordered_map>

namespace gpu {

class Copies {
 public:
  void replace(at::TensorList weights, at::TensorList copies) {
    TORCH_CHECK(weights.size() == copies.size(), "each weight needs one copy");
    Entries entries;
    for (size_t i = 0; i < weights.size(); ++i) {
      const at::Tensor& weight = weights[i];
      const at::Tensor& copy = copies[i];
      TORCH_CHECK(copy.numel() == weight.numel() && copy.device() == weight.device() &&
                      copy.element_size() == 2,
                  "a copy must have 16 bits, and its weight's size and device");
      // The order of a copy's elements is known only if both are contiguous.
      if (!weight.is_contiguous() || !copy.is_contiguous()) continue;
      entries[weight.const_data_ptr()] = {weight, copy.detach().view(weight.sizes()),
                                          weight._version()};
    }
    const std::scoped_lock lock(mutex_);
    entries_.swap(entries);
  }

  // `weight` is contiguous, and may be an alias. Undefined if there is no copy of that type, or if
  // something else has changed the weight.
  at::Tensor find(const at::Tensor& weight, at::ScalarType type) const {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(weight.const_data_ptr());
    if (found == entries_.end()) return {};
    const Entry& entry = found->second;
    // set_data() changes a weight's address and not its version.
    const bool current = entry.version == entry.weight._version() &&
                         entry.weight.const_data_ptr() == found->first &&
                         entry.copy.sizes() == weight.sizes();
    return current && entry.copy.scalar_type() == type ? entry.copy : at::Tensor();
  }

 private:
  struct Entry {
    at::Tensor weight;
    at::Tensor copy;
    int64_t version;
  };
  using Entries = std::unordered_map<const void*, Entry>;

  mutable std::mutex mutex_;
  Entries entries_;
};

}  // namespace gpu
