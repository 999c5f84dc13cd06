// The few numbers that ranks must share in every step. They travel with the gradients, so sharing
// them costs no collective of its own.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include "core/loop/meters.hpp"
#include "core/loop/requests.hpp"

namespace dshost {

class Tally {
 public:
  struct Totals {
    double loss;
    double weight;
    uint32_t requests;
  };

  explicit Tally(at::Device device)
      : on_cpu_(at::empty({kSize}, at::TensorOptions(at::kFloat).pinned_memory(!device.is_cpu()))),
        on_device_(on_cpu_.to(device)) {}

  // Returns the tensor that the strategy must sum over ranks.
  const at::Tensor& write(const Amount& loss, const Amount& weight, uint32_t requests) {
    auto* numbers = on_cpu_.mutable_data_ptr<float>();
    numbers[kLoss] = static_cast<float>(loss.number());
    numbers[kWeight] = static_cast<float>(weight.number());
    for (int bit = 0; bit < Requests::kBits; ++bit) {
      numbers[kRequests + bit] = static_cast<float>((requests >> bit) & 1U);
    }
    if (!on_device_.is_cpu()) on_device_.copy_(on_cpu_, /*non_blocking=*/true);
    if (loss.pending().defined()) on_device_[kLoss].add_(at::Tensor(loss.pending()));
    if (weight.pending().defined()) on_device_[kWeight].add_(at::Tensor(weight.pending()));
    return on_device_;
  }

  // Waits for the device.
  [[nodiscard]] Totals read() const {
    if (!on_device_.is_cpu()) on_cpu_.copy_(on_device_);
    const auto* numbers = on_cpu_.const_data_ptr<float>();
    Totals totals{.loss = numbers[kLoss], .weight = numbers[kWeight], .requests = 0};
    for (int bit = 0; bit < Requests::kBits; ++bit) {
      if (numbers[kRequests + bit] > 0) totals.requests |= 1U << bit;
    }
    return totals;
  }

 private:
  enum : uint8_t { kLoss, kWeight, kRequests, kSize = kRequests + Requests::kBits };

  at::Tensor on_cpu_;
  at::Tensor on_device_;
};

}  // namespace dshost
