// Brings a step's numbers and metrics to the host, which meanwhile may queue the next step.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <optional>
#include <vector>

#include "core/step/step_numbers.hpp"

namespace dshost {

class Readback {
 public:
  // Queues the copies. `numbers` are the bytes of StepNumbers; `metrics` is fp64, or undefined.
  Readback(const at::Tensor& numbers, const at::Tensor& metrics);

  // Waits until the device has got that far, though not for what was queued afterwards. Returns
  // false if that takes more than `seconds`.
  bool wait(std::optional<double> seconds);

  // These are valid after the wait.
  [[nodiscard]] StepNumbers& numbers() { return numbers_; }
  [[nodiscard]] const std::vector<double>& metrics() const { return metrics_; }

 private:
  void read(const at::Tensor& numbers, const at::Tensor& metrics);

  StepNumbers numbers_{};
  std::vector<double> metrics_;
  at::Tensor pinned_numbers_;
  at::Tensor pinned_metrics_;
  std::optional<c10::Event> copied_;  // while the copies are under way
};

}  // namespace dshost
