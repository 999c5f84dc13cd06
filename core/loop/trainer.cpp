#include "core/loop/trainer.hpp"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_foreach_mul.h>

#include <cmath>
#include <dshost/sdk/tensor.hpp>

#include "core/loop/buffer_backup.hpp"
#include "core/loop/check_timing.hpp"

namespace dshost {
namespace {

// More than any loss scale needs to come down. Beyond it, a run would skip for ever.
constexpr int64_t kMostSkipsInARow = 1000;

std::vector<Optimizer> make_optimizers(Context& context, const Network& network) {
  std::vector<Optimizer> optimizers;
  optimizers.reserve(network.objectives().optimizers.size());
  for (size_t i = 0; i < network.objectives().optimizers.size(); ++i) {
    optimizers.emplace_back(context, network, i);
  }
  return optimizers;
}

}  // namespace

Trainer::Trainer(Context& context, const Network& network)
    : context_(&context),
      network_(&network),
      accumulator_(context, network),
      optimizers_(make_optimizers(context, network)),
      checks_late_(checks_late(context, network, optimizers_)),
      gradients_may_change_(context.ranks().any(context.events.wanted(DSH_EVENT_BEFORE_UPDATE))),
      row_(context, !checks_late_ && network.objectives().losses.size() == 1),
      loss_scale_(context.settings, context.state),
      tally_(context.device()),
      clip_norm_(context.settings.find<double>("clip-norm")),
      skips_non_finite_(context.settings.get<std::string>("non-finite") == "skip") {
  const auto& losses = network.objectives().losses;
  for (const std::string& loss : losses) {
    names_.push_back({"train/" + loss, losses.size() > 1 ? "grad_norm/" + loss : "grad_norm"});
  }
}

bool Trainer::step(const StepBatches& step, bool makes_row) {
  context_->count_a_step();
  if (checks_late_) return run_unchecked(step);
  bool updated = false;
  for (int32_t pass = 0; pass < std::ssize(names_); ++pass) {
    const Verdict verdict = run_pass(pass, step, makes_row);
    if (verdict == Verdict::kNotFinite) break;
    updated |= verdict == Verdict::kUpdate;
  }
  if (!updated) row_.cancel();
  count_step(updated);
  return updated;
}

// Unscaling and clipping stay two multiplications: merging them whenever nobody listens in between
// would let a callback that only watches change how the run rounds.
Trainer::Verdict Trainer::run_pass(int32_t pass, const StepBatches& step, bool makes_row) {
  // A skipped step must not leave its NaNs in batch-norm statistics.
  std::optional<BufferBackup> buffers;
  if (skips_non_finite_ || loss_scale_.is_dynamic()) buffers.emplace(*network_);

  const double factor = factor_for(step.samples);
  RowExchange* row = makes_row && row_.can_start() ? &row_ : nullptr;
  pass_meters_.clear();
  const Accumulator::Sums sums = accumulator_.run(
      {.pass = pass, .factor = factor, .meters = &pass_meters_, .row = row}, step.batches);
  reduce(pass, sums, take_own_requests());
  tally_.fetch();
  tally_.wait();
  const Tally::Totals totals = tally_.totals();
  context_->requests.agree(totals.requests);

  context_->events.enter(Activity::kUpdating);
  if (totals.weight != 0) scale_gradients(pass, 1 / (factor * totals.weight));
  double norm = read_norm(pass);
  const Verdict verdict = judge(totals, norm);
  const bool admitted = verdict == Verdict::kUpdate;
  if (admitted) {
    if (gradients_may_change_) {
      context_->events.emit({.type = DSH_EVENT_BEFORE_UPDATE, .pass = pass});
      if (clip_norm_) norm = read_norm(pass);
    }
    if (clip_norm_) scale_gradients(pass, std::min(1.0, *clip_norm_ / (norm + kClipEpsilon)));
    update(pass, /*skip=*/{});
    record(pass, totals, norm, pass_meters_);
  } else if (buffers) {
    buffers->restore();
  }
  network_->strategy().call(&dsh_strategy::end_pass, pass, admitted ? 1 : 0);
  return verdict;
}

// The arithmetic of run_pass, with every decision left to the device.
bool Trainer::run_unchecked(const StepBatches& step) {
  constexpr int32_t kPass = 0;
  const double factor = factor_for(step.samples);
  pass_meters_.clear();
  // Beside a GPU, a model's CPU tensors are read at once, since ATen will not mix the two.
  const bool reads_late = context_->device().is_cpu();
  const Accumulator::Sums sums = accumulator_.run(
      {.pass = kPass, .factor = factor, .meters = &pass_meters_, .reads_late = reads_late},
      step.batches);
  // The device has all of that to do meanwhile, and the rate depends on the updates so far.
  if (!settled_ && !settle() && !std::exchange(has_miscounted_, true)) {
    context_->warn_once(
        c10::str("step ", context_->state.step + 1,
                 " had no weight, but counted until after the next forward pass; if the model or a "
                 "plugin acts on the step's number, pass --check-steps now"));
  }

  const bool alone = context_->run().world_size == 1;
  const uint32_t requests = take_own_requests();
  if (alone) context_->requests.agree(requests);
  reduce(kPass, sums, alone ? 0 : requests);

  context_->events.enter(Activity::kUpdating);
  if (!alone || sums.weight.pending().defined()) {
    multiply_gradients(kPass, tally_.correction(factor));
  } else if (const auto weight = static_cast<float>(sums.weight.number()); weight != 0) {
    scale_gradients(kPass, 1 / (factor * weight));
  }
  measure_norm(kPass);
  if (clip_norm_) multiply_gradients(kPass, tally_.clip_factor(*clip_norm_));
  update(kPass, tally_.is_unusable());
  network_->strategy().call(&dsh_strategy::end_pass, kPass, 1);

  std::swap(pass_meters_, unsettled_meters_);
  settled_ = false;
  ++context_->state.step;
  // Where the verdict is plain already, no plugin need see the step counted.
  return alone && sums.weight.is_known_zero() ? settle() : true;
}

bool Trainer::settle() {
  settled_ = true;
  {
    const bool alone = context_->run().world_size == 1;
    const ActivityScope scope(context_->status,
                              alone ? Activity::kUpdating : Activity::kWaitingForRanks);
    tally_.wait();
  }
  const Tally::Totals totals = tally_.totals();
  // When a request acts must not depend on whether something made this step settle early.
  context_->requests.agree(totals.requests & DSH_REQUEST_SUSPEND);
  context_->state.held_requests |= totals.requests & ~uint32_t{DSH_REQUEST_SUSPEND};

  --context_->state.step;
  context_->publish_progress();
  const bool updated = judge(totals, tally_.norm()) == Verdict::kUpdate;
  if (updated) {
    record(0, totals, tally_.norm(), unsettled_meters_);
  } else {
    for (Optimizer& optimizer : optimizers_) optimizer.take_back();
  }
  count_step(updated);
  context_->publish_progress();
  return updated;
}

// The true weight is known only after the reduction, and a raw sum would overflow fp16. So backward
// divides by a power of two, which rounds nothing, near the weight that is to be expected.
double Trainer::factor_for(int64_t samples) const {
  const double per_sample = network_->traits().weight_per_sample;
  const double expected = static_cast<double>(samples) * (per_sample > 0 ? per_sample : 1);
  return std::ldexp(loss_scale_.value(), -std::ilogb(expected));
}

uint32_t Trainer::take_own_requests() {
  context_->watch_for_stop();
  return context_->requests.take_proposed();
}

void Trainer::reduce(int32_t pass, const Accumulator::Sums& sums, uint32_t requests) {
  const at::Tensor& tally = tally_.write(sums.loss, sums.weight, requests);
  context_->events.enter(context_->run().world_size > 1 ? Activity::kWaitingForRanks
                                                        : Activity::kUpdating);
  network_->strategy().call(&dsh_strategy::reduce, pass, lend(tally));
}

void Trainer::measure_norm(int32_t pass) {
  network_->strategy().call(&dsh_strategy::squared_norm, pass, lend(tally_.squares()));
  tally_.fetch();
}

double Trainer::read_norm(int32_t pass) {
  measure_norm(pass);
  tally_.wait();
  return tally_.norm();
}

// Every rank has the same totals and norm, so all decide alike.
Trainer::Verdict Trainer::judge(const Tally::Totals& totals, double norm) {
  if (totals.weight == 0) return Verdict::kNoWeight;
  if (totals.weight < 0) throw std::invalid_argument("the loss's weight is negative");
  const bool loss_is_finite = std::isfinite(totals.loss) && std::isfinite(totals.weight);
  if (loss_is_finite && std::isfinite(norm)) return Verdict::kUpdate;

  const int64_t step = context_->state.step + 1;
  if (loss_is_finite && loss_scale_.shrink()) {
    context_->host.debug(
        c10::str("step ", step, " overflowed; the loss scale is now ", loss_scale_.value()));
    return Verdict::kNotFinite;
  }
  const std::string fault = c10::str(
      loss_is_finite ? "the gradient" : "the loss", " is not finite in step ", step,
      loss_is_finite && loss_scale_.is_dynamic() ? ", even at the smallest loss scale" : "");
  if (!skips_non_finite_) {
    throw std::runtime_error(fault +
                             "; check the data, lower --optim.lr, or pass --non-finite skip");
  }
  context_->warn_once(fault + "; skipping its samples");
  return Verdict::kNotFinite;
}

void Trainer::update(int32_t pass, const at::Tensor& skip) {
  for (Optimizer& optimizer : optimizers_) {
    if (optimizer.identity().pass == pass) optimizer.update(skip);
  }
}

void Trainer::record(int32_t pass, const Tally::Totals& totals, double norm, const Meters& meters) {
  const MetricNames& names = names_[pass];
  context_->training_meters.add(meters);
  if (context_->leads()) context_->training_meters.add(names.loss, totals.loss, totals.weight);
  row_.add_for_leader(names.loss, totals.loss, totals.weight);
  if (pass == 0) context_->state.loss_weight += totals.weight;

  Row& values = context_->state.step_values;
  for (const Optimizer& optimizer : optimizers_) {
    if (optimizer.identity().pass == pass) optimizer.report_rates(values);
  }
  values[names.norm] = norm;
  if (loss_scale_.is_dynamic()) values["loss_scale"] = loss_scale_.value();
}

void Trainer::scale_gradients(int32_t pass, double factor) {
  if (factor != 1) multiply_gradients(pass, factor);
}

template <class Factor>
void Trainer::multiply_gradients(int32_t pass, const Factor& factor) {
  for (const Weight& weight : network_->weights()) {
    if (weight.pass != pass || weight.slice == nullptr || weight.slice->gradient == nullptr)
      continue;
    gradients_.push_back(borrow(weight.slice->gradient));
  }
  const at::AutoDispatchBelowADInplaceOrView outside_autograd;
  if (!gradients_.empty()) at::_foreach_mul_(gradients_, factor);
  gradients_.clear();
}

void Trainer::count_step(bool updated) {
  LoopState& state = context_->state;
  if (updated) {
    ++state.step;
    state.row_due = true;
    state.skipped_in_a_row = 0;
    loss_scale_.count_update();
    return;
  }
  ++state.skipped_steps;
  if (++state.skipped_in_a_row >= kMostSkipsInARow) {
    throw std::runtime_error(c10::str(kMostSkipsInARow,
                                      " steps in a row had a loss without weight, ",
                                      "or were not finite, after step ", state.step));
  }
}

}  // namespace dshost
