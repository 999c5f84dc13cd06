#include "core/loop/trainer.hpp"

#include <ATen/ops/_foreach_mul.h>

#include <cmath>
#include <dshost/sdk/tensor.hpp>

#include "core/loop/buffer_backup.hpp"

namespace dshost {
namespace {

// More than any loss scale needs to come down. Beyond it, a run would skip for ever.
constexpr int64_t kMostSkipsInARow = 1000;

}  // namespace

Trainer::Trainer(Context& context, const Network& network)
    : context_(&context),
      network_(&network),
      accumulator_(context, network),
      loss_scale_(context.settings, context.state),
      tally_(context.device()),
      clip_norm_(context.settings.find<double>("clip-norm")),
      skips_non_finite_(context.settings.get<std::string>("non-finite") == "skip") {
  for (size_t i = 0; i < network.objectives().optimizers.size(); ++i) {
    optimizers_.emplace_back(context, network, i);
  }
}

bool Trainer::step(const StepBatches& step) {
  context_->count_a_step();
  bool updated = false;
  for (int32_t pass = 0; pass < std::ssize(network_->objectives().losses); ++pass) {
    const Verdict verdict = run_pass(pass, step);
    if (verdict == Verdict::kNotFinite) break;
    updated |= verdict == Verdict::kUpdate;
  }
  count_step(updated);
  return updated;
}

Trainer::Verdict Trainer::run_pass(int32_t pass, const StepBatches& step) {
  // A skipped step must not leave its NaNs in batch-norm statistics.
  std::optional<BufferBackup> buffers;
  if (skips_non_finite_ || loss_scale_.is_dynamic()) buffers.emplace(*network_);

  // The true weight is known only after the reduction, and a raw sum would overflow fp16.
  const double factor = loss_scale_.value() / nominal_weight(step.samples);
  pass_meters_.clear();
  const Tally::Totals totals =
      reduce(pass, accumulator_.run(pass, step.batches, factor, pass_meters_));

  context_->events.enter(Activity::kUpdating);
  if (totals.weight != 0) scale_gradients(pass, 1 / (factor * totals.weight));
  const double norm = gradient_norm(pass);
  const Verdict verdict = judge(totals, norm);
  const bool admitted = verdict == Verdict::kUpdate;
  if (admitted) {
    update(pass, norm);
    Meters& meters = context_->training_meters;
    meters.add(pass_meters_);
    if (context_->leads()) {
      meters.add("train/" + network_->objectives().losses[pass], totals.loss, totals.weight);
    }
    if (pass == 0) context_->state.loss_weight += totals.weight;
  } else if (buffers) {
    buffers->restore();
  }
  network_->strategy().call(&dsh_strategy::end_pass, pass, admitted ? 1 : 0);
  return verdict;
}

// A power of two, since dividing by one rounds nothing, and near the weight that is to be expected.
double Trainer::nominal_weight(int64_t samples) const {
  const double per_sample = network_->traits().weight_per_sample;
  const double expected = static_cast<double>(samples) * (per_sample > 0 ? per_sample : 1);
  return std::ldexp(1.0, std::ilogb(expected));
}

Tally::Totals Trainer::reduce(int32_t pass, const Accumulator::Sums& sums) {
  context_->watch_for_stop();
  const at::Tensor& tally =
      tally_.write(sums.loss, sums.weight, context_->requests.take_proposed());
  context_->events.enter(context_->run().world_size > 1 ? Activity::kWaitingForRanks
                                                        : Activity::kUpdating);
  network_->strategy().call(&dsh_strategy::reduce, pass, lend(tally));
  const Tally::Totals totals = tally_.read();
  context_->requests.agree(totals.requests);
  return totals;
}

double Trainer::gradient_norm(int32_t pass) const {
  double norm = 0;
  network_->strategy().call(&dsh_strategy::gradient_norm, pass, &norm);
  return norm;
}

// Every rank has the same totals and norm, so all decide alike.
Trainer::Verdict Trainer::judge(const Tally::Totals& totals, double norm) {
  if (totals.weight == 0) return Verdict::kNoWeight;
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

// Unscaling and clipping stay two multiplications: merging them whenever nobody listens in between
// would let a callback that only watches change how the run rounds.
void Trainer::update(int32_t pass, double norm) {
  if (context_->events.wanted(DSH_EVENT_BEFORE_UPDATE)) {
    context_->events.emit({.type = DSH_EVENT_BEFORE_UPDATE, .pass = pass});
    if (clip_norm_) norm = gradient_norm(pass);
  }
  if (clip_norm_) scale_gradients(pass, std::min(1.0, *clip_norm_ / (norm + 1e-6)));  // as PyTorch

  Row& values = context_->state.step_values;
  for (Optimizer& optimizer : optimizers_) {
    if (optimizer.identity().pass != pass) continue;
    const double rate = optimizer.update();
    if (&optimizer == &optimizers_.front()) values["lr"] = rate;
    if (optimizers_.size() > 1) values["lr/" + optimizer.identity().name] = rate;
  }
  const auto& losses = network_->objectives().losses;
  values[losses.size() > 1 ? "grad_norm/" + losses[pass] : "grad_norm"] = norm;
  if (loss_scale_.is_dynamic()) values["loss_scale"] = loss_scale_.value();
}

void Trainer::scale_gradients(int32_t pass, double factor) const {
  if (factor == 1) return;
  std::vector<at::Tensor> gradients;
  for (const Weight& weight : network_->weights()) {
    if (weight.pass != pass || weight.slice == nullptr || weight.slice->gradient == nullptr)
      continue;
    gradients.push_back(borrow(weight.slice->gradient));
  }
  if (!gradients.empty()) at::_foreach_mul_(gradients, factor);
}

void Trainer::count_step(bool updated) {
  LoopState& state = context_->state;
  if (updated) {
    ++state.step;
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
