// One training step: gradients, their reduction, the checks on them, and the update.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/loop/accumulator.hpp"
#include "core/loop/loader.hpp"
#include "core/loop/loss_scale.hpp"
#include "core/loop/optimizer.hpp"
#include "core/loop/row_exchange.hpp"
#include "core/loop/tally.hpp"

namespace dshost {

class Trainer {
 public:
  // Collective.
  Trainer(Context& context, const Network& network);

  // Collective. Returns whether any weight was updated. A step that is checked late counts as an
  // update until `settle`, or the next step, finds otherwise.
  bool step(const StepBatches& step, bool makes_row);

  [[nodiscard]] bool is_settled() const { return settled_; }
  // Waits for the last step's verdict and acts on it. Returns whether that step was an update.
  bool settle();

  // Collective. Empties the training meters into a row of means.
  Row take_row() { return row_.take(); }

  [[nodiscard]] std::vector<Optimizer>& optimizers() { return optimizers_; }

 private:
  enum class Verdict : uint8_t { kUpdate, kNoWeight, kNotFinite };

  struct MetricNames {
    std::string loss;
    std::string norm;
  };

  Verdict run_pass(int32_t pass, const StepBatches& step, bool makes_row);
  bool run_unchecked(const StepBatches& step);
  [[nodiscard]] double factor_for(int64_t samples) const;
  void reduce(int32_t pass, const Accumulator::Sums& sums, uint32_t requests);
  uint32_t take_own_requests();
  void measure_norm(int32_t pass);
  double read_norm(int32_t pass);
  Verdict judge(const Tally::Totals& totals, double norm);
  void update(int32_t pass, const at::Tensor& skip);
  void record(int32_t pass, const Tally::Totals& totals, double norm, const Meters& meters);
  void scale_gradients(int32_t pass, double factor);
  template <class Factor>
  void multiply_gradients(int32_t pass, const Factor& factor);
  void count_step(bool updated);

  Context* context_;
  const Network* network_;
  Accumulator accumulator_;
  std::vector<Optimizer> optimizers_;
  bool checks_late_;
  bool gradients_may_change_;  // on any rank, since measuring them again can be collective
  RowExchange row_;
  LossScale loss_scale_;
  Tally tally_;
  Meters pass_meters_;
  Meters unsettled_meters_;
  bool settled_ = true;
  bool has_miscounted_ = false;
  std::optional<double> clip_norm_;
  bool skips_non_finite_;
  std::vector<MetricNames> names_;     // by pass
  std::vector<at::Tensor> gradients_;  // kept for its memory
};

}  // namespace dshost
