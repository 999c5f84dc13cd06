#include "core/model/model_call.hpp"

#include <ATen/ops/tensor.h>

#include <dshost/sdk/tensor.hpp>

#include "core/data/sample_names.hpp"
#include "core/model/autocast.hpp"
#include "core/model/buffer_backup.hpp"

namespace dshost {
namespace {

at::Tensor one_number(dsh_tensor* handle, std::string_view what) {
  at::Tensor tensor = borrow(handle);
  if (!tensor.defined()) throw std::invalid_argument(c10::str(what, " is an undefined tensor"));
  if (tensor.numel() != 1) {
    throw std::invalid_argument(
        c10::str(what, " must be one number, not of shape ", tensor.sizes(), "; sum it"));
  }
  return tensor;
}

}  // namespace

ModelRunner::ModelRunner(Host host, const ModelWeights& weights, const dsh_progress& progress)
    : host_(host),
      progress_(&progress),
      weights_(&weights),
      compute_type_(compute_type(weights.config().precision)),
      recomputes_(weights.config().recomputes),
      drops_casts_(compute_type_ != at::kFloat && weights.strategy()->enter_unit != nullptr) {
  if (recomputes_ || drops_casts_) Recomputation::install();
}

BatchResult ModelRunner::run(const Batch& batch, const ModelCall& call) {
  c10::SmallVector<const char*, 8> names;
  c10::SmallVector<dsh_tensor*, 8> tensors;
  for (size_t i = 0; i < batch.tensors.size(); ++i) {
    names.push_back(batch.names[i].c_str());
    tensors.push_back(lend(batch.tensors[i]));
  }
  StepService step(*this, host_,
                   {.size = DSH_STEP_SIZE,
                    .split = call.split,
                    .pass = call.pass,
                    .filler = batch.filler ? 1 : 0,
                    .sample_count = batch.keys.size(),
                    .keys = batch.keys.data(),
                    .tensor_count = tensors.size(),
                    .tensor_names = names.data(),
                    .tensors = tensors.data(),
                    .set_loss = StepService::serve<&ModelRunner::set_loss>,
                    .backward = StepService::serve<&ModelRunner::backward>,
                    .add_metric = StepService::serve<&ModelRunner::add_metric>,
                    .output_tensor = StepService::serve<&ModelRunner::output_tensor>,
                    .output_texts = StepService::serve<&ModelRunner::output_texts>,
                    .enter_unit = StepService::serve<&ModelRunner::enter_unit>,
                    .leave_unit = StepService::serve<&ModelRunner::leave_unit>,
                    .clock = StepService::serve<&ModelRunner::clock>,
                    .source = batch.source});
  if (recomputes_ && call.split == DSH_SPLIT_TRAIN) {
    step.recompute_unit = StepService::serve<&ModelRunner::recompute_unit>;
  }
  batch_ = &batch;
  call_ = &call;
  // A capture that failed may have stopped anywhere in the model.
  result_ = {};
  open_unit_.reset();

  const Autocast autocast(weights_->device().type(), compute_type_);
  try {
    weights_->model().call(&dsh_model::step, &step);
  } catch (const UsageError&) {
    throw;  // the command is at fault, and not the samples
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(with_note(error.what(), describe_batch(batch, call.split)));
  }
  if (call.split == DSH_SPLIT_TRAIN && !result_.last_term.defined()) {
    throw std::runtime_error(
        "the model's training step set no loss; call step.loss() or step.mean_loss()");
  }
  return std::exchange(result_, {});
}

Amount ModelRunner::amount_of(dsh_number number, std::string_view what) const {
  if (number.tensor == nullptr) return number.value;
  return {one_number(number.tensor, what), call_->reads_late};
}

at::Tensor ModelRunner::add_loss_term(dsh_tensor* sum) {
  at::Tensor term = one_number(sum, "the loss");
  if (term.dim() != 0) term = term.reshape({});
  if (term.scalar_type() != at::kFloat) term = term.to(at::kFloat);
  result_.loss.add(Amount(term, call_->reads_late));
  return term;
}

void ModelRunner::set_loss(dsh_tensor* sum, dsh_number weight) {
  if (result_.last_term.defined()) {
    throw std::logic_error("the loss was set twice; add the terms up, or pass some to backward");
  }
  result_.weight = amount_of(weight, "the loss's weight (the count that divides it)");
  if (result_.weight.number() < 0)
    throw std::invalid_argument("the loss's weight (the count that divides it) is negative");
  result_.last_term = add_loss_term(sum);
}

void ModelRunner::backward(dsh_tensor* sum) {
  const at::Tensor term = add_loss_term(sum);
  if (!call_->backward) return;
  const Autocast off(weights_->device().type(), at::kFloat);
  call_->backward(term);
}

void ModelRunner::add_metric(const char* name, dsh_number sum, dsh_number weight) {
  if (call_->meters == nullptr) return;
  metric_name_.assign(split_name(call_->split)).append("/").append(name);
  call_->meters->add(metric_name_, amount_of(sum, name), amount_of(weight, name));
}

void ModelRunner::output_tensor(const char* name, dsh_tensor* rows) const {
  if (call_->outputs == nullptr) return;
  const at::Tensor tensor = borrow(rows);
  if (!tensor.defined() || tensor.dim() == 0 || tensor.size(0) != std::ssize(batch_->keys)) {
    throw std::invalid_argument(
        c10::str("the output '", name, "' needs one row per sample of the batch"));
  }
  call_->outputs->tensors[name] = tensor;
}

void ModelRunner::output_texts(const char* name, const char* const* texts) const {
  if (call_->outputs == nullptr) return;
  call_->outputs->texts[name].assign(texts, texts + batch_->keys.size());
}

void ModelRunner::clock(dsh_tensor** tensor) const {
  *tensor = hand_over(call_->clock != nullptr
                          ? *call_->clock
                          : at::tensor({progress_->step, progress_->epoch}, at::kLong)
                                .to(weights_->device(), at::kLong, /*non_blocking=*/true));
}

void ModelRunner::enter_unit(int32_t unit, dsh_tensor** tensors, uint64_t count) {
  if (open_unit_) throw std::logic_error("a unit cannot run inside another");
  open_unit_ = unit;
  const auto& strategy = weights_->strategy();
  if (strategy->enter_unit != nullptr)
    strategy.call(&dsh_strategy::enter_unit, unit, tensors, count);
  if (drops_casts_) weight_casts_.emplace();
}

void ModelRunner::recompute_unit(dsh_error* (*replay)(void*), void (*release)(void*),
                                 void* replay_context) {
  const std::shared_ptr<void> held(replay_context, release);
  if (!open_unit_) throw std::logic_error("recompute_unit must follow enter_unit");
  recomputation_.reset();
  recomputation_ = std::make_unique<Recomputation>(weights_->device(), compute_type_,
                                                   [this, replay, held, unit = *open_unit_] {
                                                     // Or batch norm would count the batch twice.
                                                     const BufferBackup buffers(*weights_, unit);
                                                     host_.check(replay(held.get()));
                                                     buffers.restore();
                                                   });
}

void ModelRunner::leave_unit(int32_t unit, dsh_tensor** tensors, uint64_t count) {
  if (std::exchange(open_unit_, std::nullopt) != unit) {
    throw std::logic_error("leave_unit must follow enter_unit of the same unit");
  }
  recomputation_.reset();
  weight_casts_.reset();
  const auto& strategy = weights_->strategy();
  if (strategy->leave_unit != nullptr)
    strategy.call(&dsh_strategy::leave_unit, unit, tensors, count);
}

}  // namespace dshost
