// The base of a model. docs/models.md walks through one.
#pragma once

#include <dshost/sdk/builder.hpp>
#include <dshost/sdk/data.hpp>
#include <dshost/sdk/step.hpp>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace dshost {

using Batch = std::vector<std::pair<std::string, at::Tensor>>;

class Model : public Data {
 public:
  using Data::Data;

  virtual void build(Builder& builder) = 0;
  virtual void step(const Step& step) = 0;

  // A model with data of its own overrides `open`, and `batch` or `load`.
  int64_t open(Split /*split*/) override {
    throw UsageError("this model has no data of its own: add a data plugin, such as 'tensors'");
  }

  // `keys` holds the request's keys, ready for index_select.
  virtual Batch batch(const BatchRequest& /*request*/, const at::Tensor& /*keys*/) {
    throw std::logic_error("a model that overrides open() must override batch() or load()");
  }

  void load(const BatchRequest& request) override {
    const at::IntArrayRef keys(request.keys().data(), request.keys().size());
    const dsh_batch_request& table = request.table();
    for (const auto& [name, tensor] : batch(request, at::tensor(keys, at::kLong))) {
      host().check(table.add(&table, name.c_str(), lend(tensor)));
    }
  }

  // Set these by the end of `build`.
  dsh_model_traits& traits() { return traits_; }

  // Whether the batch now running only keeps this rank in step with the others.
  [[nodiscard]] bool in_filler() const { return filler_; }

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_model kTable{.size = DSH_MODEL_SIZE,
                                      .build = forward<&Model::build_all>,
                                      .step = forward<&Model::run_step>};
    return id == DSH_MODEL ? &kTable : Data::find_interface(id);
  }

 private:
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
