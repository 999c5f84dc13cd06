// One training step: gradients, their reduction, the checks on them, and the update.
#pragma once

#include <optional>
#include <vector>

#include "core/loop/accumulator.hpp"
#include "core/loop/loader.hpp"
#include "core/loop/loss_scale.hpp"
#include "core/loop/optimizer.hpp"
#include "core/loop/tally.hpp"

namespace dshost {

class Trainer {
 public:
  Trainer(Context& context, const Network& network);

  // Collective. Returns whether any weight was updated.
  bool step(const StepBatches& step);

  [[nodiscard]] std::vector<Optimizer>& optimizers() { return optimizers_; }

 private:
  enum class Verdict : uint8_t { kUpdate, kNoWeight, kNotFinite };

  Verdict run_pass(int32_t pass, const StepBatches& step);
  [[nodiscard]] double nominal_weight(int64_t samples) const;
  Tally::Totals reduce(int32_t pass, const Accumulator::Sums& sums);
  [[nodiscard]] double gradient_norm(int32_t pass) const;
  Verdict judge(const Tally::Totals& totals, double norm);
  void update(int32_t pass, double norm);
  void scale_gradients(int32_t pass, double factor) const;
  void count_step(bool updated);

  Context* context_;
  const Network* network_;
  Accumulator accumulator_;
  std::vector<Optimizer> optimizers_;
  LossScale loss_scale_;
  Tally tally_;
  Meters pass_meters_;
  std::optional<double> clip_norm_;
  bool skips_non_finite_;
};

}  // namespace dshost
