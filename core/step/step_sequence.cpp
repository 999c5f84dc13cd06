#include "core/step/step_sequence.hpp"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/stack.h>

#include <dshost/sdk/tensor.hpp>

#include "core/exact/invariant_norm.hpp"
#include "core/model/buffer_backup.hpp"
#include "core/run/generators.hpp"

namespace dshost {
namespace {

std::vector<size_t> lay_out_dials(const std::vector<Optimizer>& optimizers, StepMode mode) {
  std::vector<size_t> firsts{0};
  for (const Optimizer& optimizer : optimizers) {
    firsts.push_back(firsts.back() + (mode.waits_before_update() ? 0 : optimizer.dial_count()));
  }
  return firsts;
}

}  // namespace

StepSequence::StepSequence(const Uses& uses, StepMode mode)
    : uses_(uses),
      mode_(mode),
      gradients_are_shown_(uses.ranks.any(uses.events.wanted(DSH_EVENT_BEFORE_UPDATE))),
      update_scales_gradients_(!gradients_are_shown_ &&
                               std::ranges::all_of(uses.optimizers, &Optimizer::fuses)),
      may_skip_(uses.config.first_loss_scale || uses.config.skips_non_finite ||
                uses.config.skips_spikes),
      first_dials_(lay_out_dials(uses.optimizers, mode)),
      tally_({.device = uses.ranks.device(),
              .on_host = uses.ranks.device().is_cpu() && mode.waits_before_update(),
              .dials = first_dials_.back(),
              .clip_norm = uses.config.clip_norm,
              .tells_overflows = uses.config.first_loss_scale.has_value()}),
      accumulator_(uses.ranks, uses.events, uses.weights, uses.model, tally_) {
  // NCCL's own timeout does not cover a collective that is replayed.
  if (mode.replays && uses.ranks.size() > 1) timeout_ = uses.config.timeout;
  if (update_scales_gradients_) uses.weights.keep_16_bit_copies();
  if (mode.waits_before_update()) return;
  for (size_t i = 0; i < uses.optimizers.size(); ++i) {
    uses.optimizers[i].use_dials(tally_.dials().slice(0, first_dials_[i], first_dials_[i + 1]));
  }
}

std::span<float> StepSequence::dials_of(size_t optimizer, std::span<float> dials) const {
  return dials.first(first_dials_[optimizer + 1]).subspan(first_dials_[optimizer]);
}

void StepSequence::queue_gradients(Accumulator::Order order, const std::vector<Batch>& batches,
                                   QueuedStep& queued, uint32_t& requests) {
  tally_.choose();

  // Forward and backward. Beside a GPU a model's CPU tensors are read at once, since ATen will not
  // mix the two.
  order.meters = &queued.meters;
  order.reads_late = uses_.ranks.device().is_cpu() && !mode_.waits_before_update();
  order.invariant_seed = derive_seed(uses_.config.seed, SeedUse::kInvariantTraining,
                                     uses_.state.step + uses_.state.skipped_steps, order.pass);
  const Accumulator::Sums sums = accumulator_.run(order, batches);
  if (const auto amounts = queued.meters.pending(); !amounts.empty()) {
    queued.metrics = at::stack(amounts);
  }

  // The sum over ranks. A graph would freeze the requests, which then come with the numbers.
  if (!mode_.replays) requests |= uses_.exchange.take_to_send();
  const at::Tensor& tally = tally_.add(sums.loss, sums.weight, requests);
  uses_.events.enter(uses_.ranks.size() > 1 ? Activity::kWaitingForRanks : Activity::kUpdating);
  uses_.weights.strategy().call(&dsh_strategy::reduce, order.pass, lend(tally));

  // The norm, and from it the correction, the clipping and the verdict.
  uses_.events.enter(Activity::kUpdating);
  sum_squares(order.pass);
  tally_.judge();
}

StepInFlight StepSequence::queue(int32_t pass, const std::vector<Batch>& batches,
                                 TrainingMetrics* row) {
  const auto& strategy = uses_.weights.strategy();
  // A skipped step must not leave its NaNs in batch-norm statistics.
  std::optional<BufferBackup> buffers;
  if (may_skip_) buffers.emplace(uses_.weights);

  std::shared_ptr<QueuedStep> queued;
  StepInFlight step;
  uint32_t requests = 0;
  const auto begin = [&](BatchNotes* notes) {
    queued = std::make_shared<QueuedStep>();
    step = {.queued = queued};
    queue_gradients({.pass = pass, .row = row, .notes = notes}, batches, *queued, requests);
  };
  // The only wait. Without it, the update's kernel does nothing in a step that must be skipped.
  StepNumbers* known = nullptr;
  const auto attempt = [&](BatchNotes* notes) -> StepNumbers& {
    begin(notes);
    fetch(step);
    return *(known = &read(step));
  };
  if (!mode_.waits_before_update()) {
    begin(nullptr);
  } else if (inspector_ == nullptr) {
    attempt(nullptr);
  } else {
    inspector_->run(pass, attempt);
  }
  const bool updates = known == nullptr || known->verdict() == Verdict::kUpdate;

  if (updates) {
    if (known != nullptr && gradients_are_shown_) let_plugins_see_gradients(pass, *known);
    const Optimizer::Factors factors = scale_gradients(pass, known);
    for (Optimizer& optimizer : uses_.optimizers) {
      queued->used.push_back(optimizer.pass() == pass ? optimizer.update(factors)
                                                      : Optimizer::Used());
    }
  }
  if (buffers && known == nullptr) buffers->restore_if(tally_.skip());
  if (buffers && !updates) buffers->restore();
  strategy.call(&dsh_strategy::end_pass, pass, updates ? 1 : 0);
  return step;
}

// The correction and the clipping are two multiplications, each rounded, wherever they are made.
// So a plugin that only watches the gradients between them changes no bit.
Optimizer::Factors StepSequence::scale_gradients(int32_t pass, const StepNumbers* known) {
  const at::Tensor skip = known == nullptr ? tally_.skip() : at::Tensor();
  const bool clips = tally_.clip().defined();
  if (update_scales_gradients_) return {skip, tally_.correction(), tally_.clip()};
  if (known == nullptr) {
    multiply_gradients(pass, tally_.correction());
    if (clips) multiply_gradients(pass, tally_.clip());
  } else {
    if (known->correction != 1) multiply_gradients(pass, known->correction);
    if (clips && known->clip != 1) multiply_gradients(pass, known->clip);
  }
  return {.skip = skip};
}

void StepSequence::let_plugins_see_gradients(int32_t pass, StepNumbers& numbers) {
  multiply_gradients(pass, std::exchange(numbers.correction, 1.0F));
  const bool clips = tally_.clip().defined();
  const double before = clips ? read_squares(pass) : 0;
  uses_.events.emit({.type = DSH_EVENT_BEFORE_UPDATE, .pass = pass});
  const double after = clips ? read_squares(pass) : 0;
  // The norm of unchanged gradients stays as it was first rounded.
  if (after == before) return;
  numbers.norm = std::sqrt(after);
  numbers.clip = tally_.clip_factor(numbers.norm);
}

void StepSequence::sum_squares(int32_t pass) {
  if (uses_.weights.config().is_invariant) {
    tally_.squares().fill_(invariant_squares(uses_.weights, pass, uses_.ranks));
  } else {
    uses_.weights.strategy().call(&dsh_strategy::squared_norm, pass, lend(tally_.squares()));
  }
}

double StepSequence::read_squares(int32_t pass) {
  sum_squares(pass);
  return tally_.squares().item<double>();
}

template <class Factor>
void StepSequence::multiply_gradients(int32_t pass, const Factor& factor) {
  std::vector<at::Tensor> gradients;
  for (const Weight& weight : uses_.weights.all()) {
    if (weight.pass != pass || weight.slice == nullptr || weight.slice->gradient == nullptr)
      continue;
    gradients.push_back(borrow(weight.slice->gradient));
  }
  const at::AutoDispatchBelowADInplaceOrView outside_autograd;
  if (!gradients.empty()) at::_foreach_mul_(gradients, factor);
}

void StepSequence::fetch(StepInFlight& step) const {
  if (!step.readback) step.readback.emplace(tally_.numbers(), step.queued->metrics);
}

StepNumbers& StepSequence::read(StepInFlight& step) const {
  const bool alone = uses_.ranks.size() == 1;
  const ActivityScope scope =
      uses_.events.during(alone ? Activity::kUpdating : Activity::kWaitingForRanks);
  if (!step.readback->wait(timeout_)) {
    throw std::runtime_error(c10::str(
        "a step's all-reduce of gradients did not end within --timeout, ", *timeout_, " s"));
  }
  StepNumbers& numbers = step.readback->numbers();
  if (numbers.sums.weight < 0)
    throw std::invalid_argument("the loss's weight (the count that divides it) is negative");
  return numbers;
}

void StepSequence::abandon() const {
  uses_.weights.strategy().instance().status->plugin = RankStatus::kNoPlugin;
  uses_.weights.strategy().call(&dsh_strategy::end_pass, 0, 0);
}

std::vector<at::Tensor> StepSequence::state() const {
  std::vector<at::Tensor> tensors{tally_.verdict()};
  for (const Weight& weight : uses_.weights.all()) {
    if (weight.slice == nullptr || weight.is(DSH_WEIGHT_FROZEN)) continue;
    tensors.push_back(borrow(weight.slice->values));
    if (weight.copy.defined()) tensors.push_back(weight.copy);
  }
  for (Optimizer& optimizer : uses_.optimizers) {
    for (const Optimizer::Member& member : optimizer.members()) {
      tensors.insert(tensors.end(), member.slots.begin(), member.slots.end());
    }
  }
  return tensors;
}

}  // namespace dshost
