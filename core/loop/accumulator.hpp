// Forward and backward over one step's micro-batches, for one of the model's losses.
#pragma once

#include <vector>

#include "core/loop/model_call.hpp"

namespace dshost {

class Accumulator {
 public:
  struct Sums {
    Amount loss;
    Amount weight;
  };

  Accumulator(Context& context, const Network& network);

  // Leaves the gradient of `factor` times this rank's loss sum with the strategy.
  Sums run(int32_t pass, const std::vector<Batch>& batches, double factor, Meters& meters);

 private:
  void train_only(int32_t pass) const;
  BatchResult run_batch(const Batch& batch, ModelCall& call, bool last);
  void run_filler(const Batch& batch, int32_t pass, bool last);
  void backward(int32_t pass, const at::Tensor& term, const at::Tensor& seed, bool last);

  Context* context_;
  const Network* network_;
  ModelRunner model_;
  double factor_ = 0;
  at::Tensor seed_;
  at::Tensor zero_seed_;
};

}  // namespace dshost
