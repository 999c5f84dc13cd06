// A step's numbers on the device, and the arithmetic on them.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <span>

#include "core/run/meters.hpp"
#include "core/step/step_numbers.hpp"

namespace dshost {

class Tally {
 public:
  struct Options {
    at::Device device;
    // The host works on the numbers directly. That rounds as the operations on tensors do, which
    // would take a twentieth of a small model's step on the CPU.
    bool on_host;
    size_t dials;  // further floats for the host to set
    std::optional<double> clip_norm;
    bool tells_overflows;  // whether the next step's numbers differ after kOverflow and kUnsound
  };

  // Fills in zeroed numbers and dials as they must be if the step before ends in this verdict.
  using Setter = std::function<void(Verdict last, StepNumbers& numbers, std::span<float> dials)>;

  explicit Tally(const Options& options);

  // The host need not know the last step's verdict: it sends the numbers for each one.
  void offer(const Setter& set);
  // The first operation of a step. The device takes those for the verdict that it came to.
  void choose();

  // Returns the tensor that the strategy must sum over ranks.
  const at::Tensor& add(const Amount& loss, const Amount& weight, uint32_t requests);
  // Works out the rest, once the strategy has filled `squares`.
  void judge();
  [[nodiscard]] float clip_factor(double norm) const;

  // Views of StepNumbers' fields. `clip` is undefined if the run does not clip.
  [[nodiscard]] const at::Tensor& clock() const { return clock_; }
  [[nodiscard]] const at::Tensor& seed() const { return seed_; }
  [[nodiscard]] const at::Tensor& squares() const { return squares_; }
  [[nodiscard]] const at::Tensor& correction() const { return correction_; }
  [[nodiscard]] const at::Tensor& clip() const { return clip_; }
  [[nodiscard]] const at::Tensor& skip() const { return skip_; }
  [[nodiscard]] const at::Tensor& dials() const { return dials_; }
  // The bytes of StepNumbers.
  [[nodiscard]] const at::Tensor& numbers() const { return numbers_; }
  // All that one step leaves here for the next.
  [[nodiscard]] const at::Tensor& verdict() const { return verdict_; }

 private:
  [[nodiscard]] at::Tensor field(size_t offset, at::ScalarType type, at::IntArrayRef shape) const;
  [[nodiscard]] StepNumbers& on_host() const;
  void set_row(const Setter& set, Verdict last, std::byte* row) const;
  void judge_on_host() const;

  Options options_;
  at::Tensor row_;     // StepNumbers and then the dials, as bytes
  at::Tensor offers_;  // a row for each verdict
  at::Tensor verdict_;
  at::Tensor clip_norm_;
  at::Tensor numbers_, clock_, seed_, factor_, sums_, loss_, weight_;
  at::Tensor squares_, norm_, correction_, clip_, skip_, dials_;
};

}  // namespace dshost
