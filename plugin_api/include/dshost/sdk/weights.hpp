// The model's weights as tensors, whatever the strategy. dshost/weights.h has the rules.
#pragma once

#include <dshost/weights.h>

#include <dshost/sdk/tensor.hpp>
#include <stdexcept>
#include <string>

namespace dshost {

// The model's parameters and buffers under any strategy, from LOAD or RUN_START on. A rank's slice
// of a weight is the run of consecutive elements that this rank updates.
class Weights {
 public:
  explicit Weights(Host host) : host_(host), table_(&host.service<dsh_weights>(DSH_WEIGHTS)) {}

  [[nodiscard]] uint64_t count() const { return table_->count(table_); }

  [[nodiscard]] const dsh_weight& describe(uint64_t index) const {
    const dsh_weight* weight = table_->describe(table_, index);
    if (weight == nullptr) throw std::out_of_range("there is no weight " + std::to_string(index));
    return *weight;
  }

  // The whole tensor, which you must not change. Every rank must call it.
  [[nodiscard]] at::Tensor read(uint64_t index) const { return take(table_->read, index); }

  // Replaces the weight's values. Every rank must call it, with the same values.
  void write(uint64_t index, const at::Tensor& whole) const {
    host_.check(table_->write(table_, index, lend(whole)));
  }

  // This rank's slice, or an undefined tensor. It follows later updates; do not change it.
  [[nodiscard]] at::Tensor read_slice(uint64_t index) const {
    int64_t offset = 0;
    return take(table_->read_slice, index, &offset);
  }

  // Replaces this rank's slice, unless `values` is undefined. Every rank must call it.
  void write_slice(uint64_t index, const at::Tensor& values) const {
    host_.check(table_->write_slice(table_, index, lend(values)));
  }

  // In BEFORE_UPDATE, the gradient of this rank's slice, or an undefined tensor.
  [[nodiscard]] at::Tensor gradient(uint64_t index) const { return take(table_->gradient, index); }

 private:
  template <class Function, class... Rest>
  at::Tensor take(Function function, uint64_t index, Rest... rest) const {
    dsh_tensor* handle = nullptr;
    host_.check(function(table_, index, &handle, rest...));
    return adopt(handle);
  }

  Host host_;
  const dsh_weights* table_;
};

// Saves a tensor shaped like this rank's slice of a weight, so that any strategy and number of
// ranks can resume it. Every rank that has a slice must call it, or the save fails.
inline void put_slice(const State& state, const char* key, uint64_t weight,
                      const at::Tensor& values) {
  state.host().check(state.table().put_slice(&state.table(), key, weight, lend(values)));
}

// On the CPU, or undefined if the checkpoint lacks the key or this rank has no slice.
inline at::Tensor get_slice(const State& state, const char* key, uint64_t weight) {
  dsh_tensor* handle = nullptr;
  state.host().check(state.table().get_slice(&state.table(), key, weight, &handle));
  return borrow(handle);
}

}  // namespace dshost
