// The few numbers that decide a step: the loss, its weight, the ranks' requests and the gradient's
// norm. All but the last travel with the gradients, so sharing them costs no collective of its own.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include "core/loop/meters.hpp"

namespace dshost {

class Tally {
 public:
  struct Totals {
    double loss;
    double weight;
    uint32_t requests;
  };

  explicit Tally(at::Device device);

  // Returns the tensor that the strategy must sum over ranks.
  const at::Tensor& write(const Amount& loss, const Amount& weight, uint32_t requests);
  // Where the strategy puts the squared norm.
  [[nodiscard]] const at::Tensor& squares() const { return squares_; }

  // These are worked out on the device, and round as they would on the CPU. Each is an fp32 scalar.
  [[nodiscard]] at::Tensor correction(double factor) const;  // 1 / (factor * weight)
  [[nodiscard]] at::Tensor clip_factor(double limit) const;
  [[nodiscard]] at::Tensor is_unusable() const;  // 1 without weight, or if anything is not finite

  // Queues a copy for the CPU. The next `write` must come after the wait for it.
  void fetch();
  // Waits until the device has got that far, though not for what was queued afterwards.
  void wait() const;
  [[nodiscard]] Totals totals() const;
  [[nodiscard]] double norm() const;

 private:
  at::Tensor numbers_;
  at::Tensor loss_;  // views of numbers_
  at::Tensor weight_;
  at::Tensor squares_;
  // Pinned. On the CPU, the very same tensors.
  at::Tensor cpu_numbers_;
  at::Tensor cpu_squares_;
  c10::Event fetched_;
};

// As PyTorch clips.
inline constexpr double kClipEpsilon = 1e-6;

}  // namespace dshost
