// Runs the model on one batch, and stands behind the dsh_step that it sees.
#pragma once

#include <functional>

#include "core/data/batch.hpp"
#include "core/model/model_weights.hpp"
#include "core/model/recomputation.hpp"
#include "core/model/weight_casts.hpp"
#include "core/run/meters.hpp"

namespace dshost {

struct Outputs {
  std::map<std::string, at::Tensor> tensors;
  std::map<std::string, std::vector<std::string>> texts;
};

struct BatchResult {
  at::Tensor last_term;  // of the loss, its backward pass still to run; undefined if none was set
  Amount loss;           // all terms
  Amount weight;
};

struct ModelCall {
  int32_t split = DSH_SPLIT_TRAIN;
  int32_t pass = 0;
  Meters* meters = nullptr;                         // null to discard the metrics
  Outputs* outputs = nullptr;                       // null to discard the outputs
  std::function<void(const at::Tensor&)> backward;  // empty outside training
  bool reads_late = false;            // numbers stay tensors, as on a GPU they always do
  const at::Tensor* clock = nullptr;  // null outside training
};

class ModelRunner {
 public:
  ModelRunner(Host host, const ModelWeights& weights, const dsh_progress& progress);

  BatchResult run(const Batch& batch, const ModelCall& call);

 private:
  using StepService = Service<dsh_step, ModelRunner>;

  [[nodiscard]] Amount amount_of(dsh_number number, std::string_view what) const;
  at::Tensor add_loss_term(dsh_tensor* sum);
  void set_loss(dsh_tensor* sum, dsh_number weight);
  void backward(dsh_tensor* sum);
  void add_metric(const char* name, dsh_number sum, dsh_number weight);
  void output_tensor(const char* name, dsh_tensor* rows) const;
  void output_texts(const char* name, const char* const* texts) const;
  void clock(dsh_tensor** tensor) const;
  void enter_unit(int32_t unit, dsh_tensor** tensors, uint64_t count);
  void leave_unit(int32_t unit, dsh_tensor** tensors, uint64_t count);
  void recompute_unit(dsh_error* (*replay)(void*), void (*release)(void*), void* replay_context);

  Host host_;
  const dsh_progress* progress_;
  const ModelWeights* weights_;
  at::ScalarType compute_type_;
  bool recomputes_;
  bool drops_casts_;

  const Batch* batch_ = nullptr;
  const ModelCall* call_ = nullptr;
  BatchResult result_;
  std::optional<int32_t> open_unit_;
  std::unique_ptr<Recomputation> recomputation_;
  std::optional<WeightCasts> weight_casts_;
  std::string metric_name_;  // kept for its memory
};

}  // namespace dshost
