// The base of a model. docs/guides/write-a-model.md walks through one.
#pragma once

#include <dshost/inputs.h>

#include <dshost/sdk/builder.hpp>
#include <dshost/sdk/data.hpp>
#include <dshost/sdk/step.hpp>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace dshost {

// The named tensors of a batch, on the CPU.
using Batch = std::vector<std::pair<std::string, at::Tensor>>;

class Model : public Data {
 public:
  using Data::Data;

  // Makes the network on the CPU and declares every weight.
  virtual void build(Builder& builder) = 0;
  // Runs the network on one batch, and gives the loss, the metrics and the outputs.
  virtual void step(const Step& step) = 0;

  // A model with data of its own overrides `open`, and `batch` or `load`.
  int64_t open(Split /*split*/) override {
    throw UsageError("this model has no data of its own: add a data plugin, such as 'tensors'");
  }

  // The tensors of some samples. `keys` holds the request's keys, ready for index_select.
  virtual Batch batch(const BatchRequest& /*request*/, const at::Tensor& /*keys*/) {
    throw std::logic_error("a model that overrides open() must override batch() or load()");
  }

  void load(const BatchRequest& request) override {
    const at::IntArrayRef keys(request.keys().data(), request.keys().size());
    deliver(batch(request, at::tensor(keys, at::kLong)), request.table());
  }

  // The same batch from raw inputs, such as sentences, for programs that call the packed model.
  virtual Batch batch_from_inputs(std::span<const std::string_view> /*inputs*/) {
    throw UsageError("this model takes tensors only, since it does not override batch_from_inputs");
  }

  // What the model saved in DSH_EVENT_SAVE beside the weights that it is about to get, such as a
  // vocabulary. Read it in `open` or `build`. It is empty if the model starts from scratch.
  [[nodiscard]] State saved_state() const {
    const auto* table = host().find_service<dsh_state>(DSH_SAVED_STATE);
    if (table == nullptr) throw std::logic_error("call saved_state() in prepare, open or build");
    return {host(), *table};
  }

  // What dshost should know of the model's steps. Set these by the end of `build`.
  dsh_model_traits& traits() { return traits_; }

  // Whether the batch now running only keeps this rank in step with the others.
  [[nodiscard]] bool in_filler() const { return filler_; }

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_model kTable{.size = DSH_MODEL_SIZE,
                                      .build = forward<&Model::build_all>,
                                      .step = forward<&Model::run_step>};
    static constexpr dsh_inputs kInputs{.size = DSH_INPUTS_SIZE,
                                        .load = forward<&Model::load_inputs>};
    if (id == DSH_INPUTS) return &kInputs;
    return id == DSH_MODEL ? &kTable : Data::find_interface(id);
  }

 private:
  void deliver(const Batch& tensors, const dsh_batch_request& request) const {
    for (const auto& [name, tensor] : tensors) {
      host().check(request.add(&request, name.c_str(), lend(tensor)));
    }
  }

  void load_inputs(const dsh_batch_request* request, const char* const* inputs,
                   const uint64_t* lengths) {
    std::vector<std::string_view> views;
    views.reserve(request->count);
    for (uint64_t i = 0; i < request->count; ++i) views.emplace_back(inputs[i], lengths[i]);
    deliver(batch_from_inputs(views), *request);
  }

  void build_all(const dsh_builder* table, dsh_model_traits* traits) {
    Builder builder(host(), *table);
    build(builder);
    for (const auto& module : builder.modules()) {
      // A part that the model left in evaluation mode, such as a frozen backbone, stays in it.
      for (const auto& part : module->modules()) {
        if (part->is_training()) continue;
        always_evaluating_.push_back(part);
      }
    }
    modules_ = builder.modules();
    traits->uses_collectives = traits_.uses_collectives;
    traits->weight_per_sample = traits_.weight_per_sample;
    traits->flops_per_weight = traits_.flops_per_weight;
  }

  void run_step(const dsh_step* table) {
    const Step current(host(), *table);
    if (current.training() != training_) {
      training_ = current.training();
      for (const auto& module : modules_) module->train(training_);
      for (const auto& module : always_evaluating_) module->eval();
    }
    filler_ = current.filler();
    step(current);
  }

  dsh_model_traits traits_{.size = DSH_MODEL_TRAITS_SIZE};
  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  std::vector<std::shared_ptr<torch::nn::Module>> always_evaluating_;
  bool training_ = true;
  bool filler_ = false;
};

}  // namespace dshost
