// One pass over a split without training. It leaves no trace on the training that it interrupts.
#pragma once

#include <optional>

#include "core/loop/limits.hpp"
#include "core/loop/loader.hpp"
#include "core/loop/model_call.hpp"
#include "core/loop/predictions.hpp"

namespace dshost {

class Evaluator {
 public:
  Evaluator(Context& context, Network& network, DataSource& data, int32_t split);

  static BatchLimit batch_limit(const Settings& settings, int32_t split) {
    return {settings, "limit-" + split_name(split) + "-batches"};
  }

  // Collective. Records the metrics, unless the run must suspend first: then it returns false.
  bool evaluate(uint32_t row_flags, Predictions* predictions = nullptr);

  // Collective. Tries a few batches, so that a fault shows before hours of training.
  void check_sanity(int64_t batches);

  [[nodiscard]] int64_t samples_seen() const { return samples_seen_; }

 private:
  std::optional<Row> run(std::optional<int64_t> limit, uint32_t flags, Predictions* predictions);
  void run_batch(const Batch& batch, Meters& meters, Predictions* predictions);

  Context* context_;
  Network* network_;
  ModelRunner model_;
  Loader loader_;
  std::optional<int64_t> limit_;
  int64_t samples_seen_ = 0;
};

}  // namespace dshost
