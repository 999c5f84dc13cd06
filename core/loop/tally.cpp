#include "core/loop/tally.hpp"

#include <ATen/ops/zeros.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cmath>
#include <limits>

#include "core/loop/requests.hpp"

namespace dshost {
namespace {

enum : uint8_t { kLoss, kWeight, kRequests, kSize = kRequests + Requests::kBits };

at::Tensor within_reach(const at::Tensor& tensor) {
  return tensor.is_cpu() ? tensor : tensor.cpu().pin_memory();
}

}  // namespace

Tally::Tally(at::Device device)
    : numbers_(at::zeros({kSize}, at::device(device).dtype(at::kFloat))),
      loss_(numbers_[kLoss]),
      weight_(numbers_[kWeight]),
      squares_(numbers_.new_zeros({}, at::kDouble)),
      cpu_numbers_(within_reach(numbers_)),
      cpu_squares_(within_reach(squares_)),
      fetched_(device.type()) {}

const at::Tensor& Tally::write(const Amount& loss, const Amount& weight, uint32_t requests) {
  auto* numbers = cpu_numbers_.mutable_data_ptr<float>();
  numbers[kLoss] = static_cast<float>(loss.number());
  numbers[kWeight] = static_cast<float>(weight.number());
  for (int bit = 0; bit < Requests::kBits; ++bit) {
    numbers[kRequests + bit] = static_cast<float>((requests >> bit) & 1U);
  }
  if (!numbers_.is_cpu()) numbers_.copy_(cpu_numbers_, /*non_blocking=*/true);
  if (loss.pending().defined()) loss_.add_(at::Tensor(loss.pending()));
  if (weight.pending().defined()) weight_.add_(at::Tensor(weight.pending()));
  return numbers_;
}

at::Tensor Tally::correction(double factor) const {
  return weight_.to(at::kDouble).mul_(factor).reciprocal_().to(at::kFloat);
}

at::Tensor Tally::clip_factor(double limit) const {
  const at::Tensor divisor = squares_.sqrt().add_(kClipEpsilon);
  return squares_.new_full({}, limit).div_(divisor).clamp_max_(1).to(at::kFloat);
}

// A sum in fp64 is finite just if all three are, and NaN fails every comparison.
at::Tensor Tally::is_unusable() const {
  const at::Tensor finite =
      squares_.add(loss_).add_(weight_).abs_().lt(std::numeric_limits<double>::infinity());
  return finite.logical_and_(weight_.gt(0)).logical_not_().to(at::kFloat);
}

void Tally::fetch() {
  if (numbers_.is_cpu()) return;
  cpu_numbers_.copy_(numbers_, /*non_blocking=*/true);
  cpu_squares_.copy_(squares_, /*non_blocking=*/true);
  const at::Device device = numbers_.device();
  fetched_.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

void Tally::wait() const {
  if (!numbers_.is_cpu()) fetched_.synchronize();
}

Tally::Totals Tally::totals() const {
  const auto* numbers = cpu_numbers_.const_data_ptr<float>();
  Totals totals{.loss = numbers[kLoss], .weight = numbers[kWeight], .requests = 0};
  for (int bit = 0; bit < Requests::kBits; ++bit) {
    if (numbers[kRequests + bit] > 0) totals.requests |= 1U << bit;
  }
  return totals;
}

double Tally::norm() const { return std::sqrt(*cpu_squares_.const_data_ptr<double>()); }

}  // namespace dshost
