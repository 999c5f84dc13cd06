// A packed model within another's program. It is built, loaded and called by the very parts that
// `dshost predict` uses, without that command's data, ranks and files.
#include "core/job/called_model.hpp"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <dshost/inputs.h>

#include <cstring>
#include <numeric>

#include "core/data/batch_filler.hpp"
#include "core/infer/lent_outputs.hpp"
#include "core/loop/session.hpp"
#include "core/resume/evaluated_weights.hpp"
#include "core/run/generators.hpp"
#include "core/run/tensors.hpp"

namespace dshost {
namespace {

// A copy, since a model may change its batch in place.
at::Tensor copy_of(const dsh_named_array& array) {
  const at::IntArrayRef shape(array.shape, array.dimensions);
  at::Tensor tensor = at::empty(shape, dtype_named(array.dtype));
  if (tensor.nbytes() == 0) return tensor;
  if (array.data == nullptr) throw UsageError(c10::str("the input '", array.name, "' has no data"));
  std::memcpy(tensor.data_ptr(), array.data, tensor.nbytes());
  return tensor;
}

void check_input(const dsh_named_array* array) {
  if (array == nullptr || array->size < DSH_SIZE_TO(dsh_named_array, data) ||
      array->name == nullptr || array->dtype == nullptr || array->shape == nullptr ||
      array->dimensions == 0) {
    throw UsageError(
        "a dsh_named_array is incomplete: set size to DSH_NAMED_ARRAY_SIZE, and give it a name, a "
        "dtype, and a shape whose first dimension counts the samples");
  }
}

Batch batch_of(int64_t samples) {
  if (samples < 1) throw UsageError("a batch needs at least one sample");
  Batch batch{.keys = std::vector<int64_t>(samples)};
  std::iota(batch.keys.begin(), batch.keys.end(), 0);
  return batch;
}

// Through the storage, so that the views which the model or the strategy has taken follow.
void share_memory(const at::Tensor& own, const at::Tensor& other) {
  if (!own.is_same_size(other) || own.storage().nbytes() != other.storage().nbytes()) {
    throw std::runtime_error(
        "concurrent calls need several instances of the model, but its build() gave two of "
        "them weights of different shapes");
  }
  if (own.is_alias_of(other)) return;
  own.storage().set_data_ptr_noswap(
      {other.storage().mutable_data(), new c10::Storage(other.storage()),
       [](void* kept) { delete static_cast<c10::Storage*>(kept); }, other.device()});
}

class ModelCopy final : public CalledModel {
 public:
  // With a null `first`, it reads the weights from the folder.
  ModelCopy(const Job& job, const ModelCopy* first) : run_(job, read_config(job)) {
    const std::vector<at::Tensor> generators = generator_states(at::kCPU);
    const auto restore = c10::make_scope_exit([&] { set_generator_states(at::kCPU, generators); });
    run_.create_plugins();
    first != nullptr ? follow(*first) : load();
    const Instance& model = run_.weights.model().instance();
    run_.progress.state.step = source_.step;
    run_.progress.state.epoch = source_.epoch;
    run_.progress.publish();
    run_.saved.send_state(run_.events, model, source_.step);
    run_.saved.close();
    raw_inputs_ = find_interface<dsh_inputs>(model, DSH_INPUTS);
    runner_.emplace(run_.ranks.host(), run_.weights, run_.progress.published);
    run_.events.emit({.type = DSH_EVENT_RUN_START});
    run_.events.emit({.type = DSH_EVENT_EVAL_START, .split = DSH_SPLIT_PREDICT});
  }

  std::unique_ptr<dsh_outputs> run(std::span<const dsh_named_array* const> inputs) override {
    std::ranges::for_each(inputs, check_input);
    Batch batch = batch_of(inputs.empty() ? 0 : inputs.front()->shape[0]);
    for (const dsh_named_array* input : inputs) {
      batch.names.emplace_back(input->name);
      batch.tensors.push_back(copy_of(*input));
    }
    return run(batch);
  }

  std::unique_ptr<dsh_outputs> run(std::span<const char* const> inputs,
                                   const uint64_t* lengths) override {
    if (!raw_inputs_) {
      throw UsageError(
          "this model takes tensors only, since it does not implement raw inputs; call "
          "predict_tensors in C++, or dshost_predict in C");
    }
    Batch batch = batch_of(std::ssize(inputs));
    BatchFiller filler{.batch = &batch};
    const auto request =
        filler.request(run_.ranks.host(),
                       {.split = DSH_SPLIT_PREDICT,
                        .seed = derive_seed(run_.config.seed, SeedUse::kData, DSH_SPLIT_PREDICT)});
    raw_inputs_->call(&dsh_inputs::load, &request, inputs.data(), lengths);
    return run(batch);
  }

  [[nodiscard]] std::unique_ptr<CalledModel> replicate(const Job& job) const override {
    return std::make_unique<ModelCopy>(job, this);
  }

 private:
  // Also when the constructor fails, or the caller's process would keep the model's memory.
  struct Cleanup {
    Plugins& plugins;
    ~Cleanup() { plugins.destroy_all(); }
  };

  void load() {
    source_ = find_evaluated_weights(run_.ranks, run_.records, run_.config.start,
                                     /*in_a_run=*/false);
    run_.saved.open(store::open_weights(source_.path), source_.path);
    run_.build_model(/*saved_weights_follow=*/true);
    run_.saved.load_into(run_.weights, /*partial=*/false);
    for (const Weight& weight : run_.weights.all()) {
      loaded_.push_back(weight.is(DSH_WEIGHT_BUFFER) ? weight.tensor.clone() : weight.tensor);
    }
  }

  // Each instance has its own buffers, since a model may keep a cache in one.
  void follow(const ModelCopy& first) {
    source_ = first.source_;
    run_.saved.open_state_of(first.run_.saved);
    run_.weights.build(run_.plugins, run_.config.seed);
    run_.saved.withdraw();
    for (size_t index = 0; index < run_.weights.all().size(); ++index) {
      const Weight& weight = run_.weights.at(index);
      if (weight.is(DSH_WEIGHT_BUFFER)) {
        weight.tensor.copy_(first.loaded_.at(index));
      } else {
        share_memory(weight.tensor, first.loaded_.at(index));
      }
    }
  }

  std::unique_ptr<dsh_outputs> run(const Batch& batch) {
    const c10::NoGradGuard no_gradients;
    Outputs outputs;
    runner_->run(batch, {.split = DSH_SPLIT_PREDICT, .outputs = &outputs});
    return lend_outputs(std::move(outputs));
  }

  Session run_;
  Cleanup cleanup_{run_.plugins};
  EvaluatedWeights source_;
  std::vector<at::Tensor> loaded_;  // the first instance's weights, as they were before any call
  std::optional<Interface<dsh_inputs>> raw_inputs_;
  std::optional<ModelRunner> runner_;
};

}  // namespace
}  // namespace dshost

extern "C" __attribute__((visibility("default"))) dshost::CalledModel* dshost_core_open_model(
    const dshost::Job& job) {
  return new dshost::ModelCopy(job, nullptr);
}
