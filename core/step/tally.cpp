#include "core/step/tally.hpp"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/add.h>
#include <ATen/ops/div.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/ne.h>
#include <ATen/ops/reciprocal.h>
#include <ATen/ops/sqrt.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstring>

namespace dshost {
namespace {

// As PyTorch clips.
constexpr double kClipEpsilon = 1e-6;

constexpr int64_t kSums = sizeof(StepNumbers::Sums) / sizeof(float);

int64_t row_bytes(size_t dials) {
  constexpr size_t kAlignment = alignof(StepNumbers);
  const size_t bytes = sizeof(StepNumbers) + dials * sizeof(float);
  return static_cast<int64_t>((bytes + kAlignment - 1) / kAlignment * kAlignment);
}

// Zero if `number` is finite, and otherwise NaN.
at::Tensor zero_if_finite(const at::Tensor& number) { return number.sub(number); }

}  // namespace

Tally::Tally(const Options& options)
    : options_(options),
      row_(at::zeros({1, row_bytes(options.dials)}, at::device(options.device).dtype(at::kByte))),
      offers_(row_.new_zeros({kVerdicts.size(), row_.numel()})),
      verdict_(row_.new_zeros({1}, at::kLong)),
      numbers_(field(0, at::kByte, {sizeof(StepNumbers)})),
      clock_(field(offsetof(StepNumbers, clock), at::kLong, {2})),
      seed_(field(offsetof(StepNumbers, seed), at::kFloat, {})),
      factor_(field(offsetof(StepNumbers, factor), at::kDouble, {})),
      sums_(field(offsetof(StepNumbers, sums), at::kFloat, {kSums})),
      loss_(field(offsetof(StepNumbers, sums.loss), at::kFloat, {})),
      weight_(field(offsetof(StepNumbers, sums.weight), at::kFloat, {})),
      squares_(field(offsetof(StepNumbers, squares), at::kDouble, {})),
      norm_(field(offsetof(StepNumbers, norm), at::kDouble, {})),
      correction_(field(offsetof(StepNumbers, correction), at::kFloat, {})),
      skip_(field(offsetof(StepNumbers, skip), at::kFloat, {})),
      dials_(field(sizeof(StepNumbers), at::kFloat, {static_cast<int64_t>(options.dials)})) {
  if (!options.clip_norm) return;
  clip_norm_ = norm_.new_full({}, *options.clip_norm);
  clip_ = field(offsetof(StepNumbers, clip), at::kFloat, {});
}

// Each has a version of its own, or autograd would take a write to one for a change to all.
at::Tensor Tally::field(size_t offset, at::ScalarType type, at::IntArrayRef shape) const {
  const auto bytes = c10::multiply_integers(shape) * static_cast<int64_t>(c10::elementSize(type));
  return row_[0]
      .narrow(0, static_cast<int64_t>(offset), bytes)
      .view(type)
      .view(shape)
      .variable_data();
}

StepNumbers& Tally::on_host() const { return *static_cast<StepNumbers*>(row_.data_ptr()); }

void Tally::set_row(const Setter& set, Verdict last, std::byte* row) const {
  std::memset(row, 0, row_.numel());
  set(last, *reinterpret_cast<StepNumbers*>(row),
      {reinterpret_cast<float*>(row + sizeof(StepNumbers)), options_.dials});
}

void Tally::offer(const Setter& set) {
  if (options_.on_host)
    return set_row(set, Verdict::kUpdate, static_cast<std::byte*>(row_.data_ptr()));
  // The allocator of pinned memory reuses this only once the copy is done.
  const at::Tensor staged =
      at::empty(offers_.sizes(), at::dtype(at::kByte).pinned_memory(!offers_.is_cpu()));
  auto* row = static_cast<std::byte*>(staged.data_ptr());
  for (const Verdict last : kVerdicts) set_row(set, last, std::exchange(row, row + row_.numel()));
  offers_.copy_(staged, /*non_blocking=*/true);
}

void Tally::choose() {
  if (!options_.on_host) at::index_select_out(row_, offers_, 0, verdict_);
}

const at::Tensor& Tally::add(const Amount& loss, const Amount& weight, uint32_t requests) {
  if (options_.on_host) {
    StepNumbers& numbers = on_host();
    numbers.sums.loss = static_cast<float>(loss.read());
    numbers.sums.weight = static_cast<float>(weight.read());
    numbers.add_requests(requests);
    return sums_;
  }
  for (const auto& [sum, amount] : {std::pair(&loss_, &loss), std::pair(&weight_, &weight)}) {
    if (amount->number() != 0) sum->add_(amount->number());
    if (amount->pending().defined()) sum->add_(at::Tensor(amount->pending()));
  }
  for (int bit = 0; bit < Requests::kBits; ++bit) {
    if (((requests >> bit) & 1U) != 0) sums_[kSums - Requests::kBits + bit].add_(1);
  }
  return sums_;
}

// A replayed step of a small model costs by the operation, so these are as few as can be. Without
// weight the norm is not finite, and a sum in fp64 is finite just if its fp32 terms are.
void Tally::judge() {
  if (options_.on_host) return judge_on_host();
  const at::AutoDispatchBelowADInplaceOrView outside_autograd;
  const at::Tensor divisor = factor_.mul(weight_);
  at::reciprocal_out(correction_, divisor);
  at::sqrt_out(norm_, squares_).div_(divisor);
  if (clip_.defined()) at::div_out(clip_, clip_norm_, norm_.add(kClipEpsilon)).clamp_max_(1);

  const at::Tensor loss_and_weight = divisor.add(loss_);
  const at::Tensor everything = zero_if_finite(loss_and_weight.add(norm_));
  at::ne_out(skip_, everything, 0);
  at::ne_out(verdict_, everything.view({1}), 0);
  if (!options_.tells_overflows) return;
  verdict_.add_(zero_if_finite(loss_and_weight.add(divisor.reciprocal())).ne(0));
}

void Tally::judge_on_host() const {
  StepNumbers& numbers = on_host();
  const double divisor = numbers.factor * numbers.sums.weight;
  numbers.correction = static_cast<float>(1 / divisor);
  numbers.norm = std::sqrt(numbers.squares) / divisor;
  if (clip_.defined()) numbers.clip = clip_factor(numbers.norm);
}

float Tally::clip_factor(double norm) const {
  return std::min(1.0F, static_cast<float>(*options_.clip_norm / (norm + kClipEpsilon)));
}

}  // namespace dshost
