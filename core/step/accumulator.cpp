#include "core/step/accumulator.hpp"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros.h>
#include <dshost/data.h>

#include <cmath>
#include <dshost/sdk/tensor.hpp>

#include "core/exact/ordered_meters.hpp"
#include "core/model/buffer_backup.hpp"
#include "core/run/generators.hpp"

namespace dshost {

namespace {

void require_same_loss(const BatchResult& first, const BatchResult& again) {
  if (first.loss.read() == again.loss.read() || std::isnan(first.loss.read())) return;
  throw UsageError(
      "--invariant is not possible with this model: the same batch, weights and seed gave two "
      "losses. It keeps state outside its buffers, or draws random numbers from a generator other "
      "than LibTorch's");
}

}  // namespace

Accumulator::Accumulator(const Ranks& ranks, Events& events, const ModelWeights& weights,
                         ModelRunner& model, const Tally& tally)
    : ranks_(&ranks),
      events_(&events),
      weights_(&weights),
      model_(&model),
      tap_(weights),
      seed_(tally.seed()),
      clock_(tally.clock()),
      zero_seed_(at::zeros({}, weights.device())) {}

Accumulator::Sums Accumulator::run(const Order& order, const std::vector<Batch>& batches) {
  const int32_t pass = order.pass;
  train_only(pass);
  order_ = order;
  if (weights_->config().is_invariant) return run_invariantly(batches);

  Sums sums;
  ModelCall call{.pass = pass, .meters = order.meters, .reads_late = order.reads_late};
  for (const Batch& batch : batches) {
    const bool last = &batch == &batches.back();
    if (!batch.filler) {
      const BatchResult result = run_and_note(batch, call, last);
      sums.loss.add(result.loss.unless_weightless(result.weight));
      sums.weight.add(result.weight);
    } else if (weights_->needs_fillers()) {
      run_filler(batch, pass, last);
    } else if (last) {
      end_forward_passes();
    }
    events_->emit({.type = DSH_EVENT_AFTER_BACKWARD, .pass = pass});
  }
  return sums;
}

// Each micro-batch runs as it would on a rank of its own: from the step's first buffers, and with
// its own seed. The buffers that last are those of the first.
Accumulator::Sums Accumulator::run_invariantly(const std::vector<Batch>& batches) {
  const std::string loss_key = ".loss";  // the model's metrics begin with "train/"
  const BufferBackup at_start(*weights_);
  std::optional<BufferBackup> after_first;
  OrderedMeters records;
  for (int64_t round = 0; round < std::ssize(batches); ++round) {
    const Batch& batch = batches[round];
    const auto prepare = [&] {
      const int64_t index = round * ranks_->size() + (batch.filler ? 0 : ranks_->rank());
      seed_generators(weights_->device(), dsh_mix(order_.invariant_seed, index));
      at_start.restore();
    };
    const bool tests_model = !std::exchange(has_tested_model_, true);
    const bool last = &batch == &batches.back();
    prepare();
    BatchResult result;
    if (batch.filler) {
      result = run_filler(batch, order_.pass, last && !tests_model);
    } else {
      ModelCall call{.pass = order_.pass, .meters = &records.next()};
      result = run_and_note(batch, call, last && !tests_model);
      call.meters->add(loss_key, result.loss, result.weight);
    }
    if (round == 0) after_first.emplace(*weights_);
    if (tests_model) {
      prepare();
      require_same_loss(
          result, run_filler({batch.keys, true, batch.names, batch.tensors}, order_.pass, last));
    }
    events_->emit({.type = DSH_EVENT_AFTER_BACKWARD, .pass = order_.pass});
  }
  if (after_first) after_first->restore();
  records.add_to(*order_.meters, *ranks_);
  const auto [loss, weight] = order_.meters->take(loss_key);
  return {loss, weight};
}

void Accumulator::train_only(int32_t pass) const {
  if (weights_->config().losses.size() == 1) return;
  for (const Weight& weight : weights_->all()) {
    if (weight.pass != DSH_NO_PASS) weight.tensor.set_requires_grad(weight.pass == pass);
  }
}

// This comes at the same place among every rank's collectives: before the last backward pass, which
// starts them whenever its gradients happen to be ready.
void Accumulator::end_forward_passes() const {
  if (order_.row != nullptr) order_.row->send_early(*order_.meters);
}

at::Tensor Accumulator::seed_for(const Amount& weight) const {
  return weight.pending().defined() ? seed_.mul(at::Tensor(weight.pending()).ne(0)) : seed_;
}

BatchResult Accumulator::run_batch(const Batch& batch, ModelCall& call, bool last) {
  has_earlier_terms_ = false;
  call.clock = &clock_;
  call.backward = [this, &batch](const at::Tensor& term) {
    if (weights_->config().is_invariant) {
      throw UsageError(
          "--invariant is not possible with a model that runs backward on parts of its loss");
    }
    backward(order_.pass, term, batch.filler ? zero_seed_ : seed_, /*last=*/false);
    has_earlier_terms_ = true;
    events_->enter(Activity::kForward);
  };
  events_->enter(Activity::kForward);
  BatchResult result = model_->run(batch, call);
  if (last) end_forward_passes();

  const bool counts = !batch.filler && !result.weight.is_known_zero();
  const bool needed = counts || weights_->needs_fillers();
  if (needed && (result.last_term.requires_grad() || !has_earlier_terms_)) {
    // Samples without weight still shape other ranks' losses through shared statistics.
    std::optional<GradientTap::Use> without_nans;
    if (!counts && !batch.filler) {
      without_nans.emplace(tap_, call.pass,
                           [](const at::Tensor& gradient) { return gradient.nan_to_num(0, 0, 0); });
    }
    backward(call.pass, result.last_term, counts ? seed_for(result.weight) : zero_seed_, last);
  }
  return result;
}

BatchResult Accumulator::run_and_note(const Batch& batch, ModelCall& call, bool last) {
  if (order_.notes == nullptr) return run_batch(batch, call, last);
  BatchNote& note = order_.notes->emplace_back(BatchNote{.keys = batch.keys});
  const GradientTap::Use noting(tap_, call.pass, [&note](const at::Tensor& gradient) {
    const at::Tensor values = gradient.is_sparse() ? gradient._values() : gradient;
    note.norms.push_back(at::linalg_vector_norm(values).to(at::kFloat));
    return gradient;
  });
  BatchResult result = run_batch(batch, call, last);
  note.loss = result.loss;
  note.weight = result.weight;
  return result;
}

// It joins every collective that the other ranks' batches run, and changes nothing. Seeding
// backward with zero is not enough to silence it: zero over zero is NaN.
BatchResult Accumulator::run_filler(const Batch& batch, int32_t pass, bool last) {
  const BufferBackup buffers(*weights_);
  const std::vector<at::Tensor> generators = generator_states(weights_->device());
  const GradientTap::Use zeros(tap_, pass, [](const at::Tensor& gradient) {
    return at::zeros(gradient.sizes(), gradient.options());
  });
  ModelCall call{.pass = pass};
  BatchResult result = run_batch(batch, call, last);

  set_generator_states(weights_->device(), generators);
  buffers.restore();
  return result;
}

void Accumulator::backward(int32_t pass, const at::Tensor& term, const at::Tensor& seed,
                           bool last) {
  if (!term.requires_grad()) {
    throw std::runtime_error("the model's '" + weights_->config().losses[pass] +
                             "' depends on none of the parameters that it is to train");
  }
  events_->enter(Activity::kBackward);
  const dsh_backward request{.size = DSH_BACKWARD_SIZE,
                             .pass = pass,
                             .last = last ? 1 : 0,
                             .model_has_collectives = weights_->traits().uses_collectives,
                             .loss = lend(term),
                             .seed = lend(seed)};
  weights_->strategy().call(&dsh_strategy::backward, &request);
}

}  // namespace dshost
