// The training loop: steps, and between them validation, epochs, saves and stops.
#pragma once

#include <optional>

#include "core/loop/checkpointer.hpp"
#include "core/loop/evaluator.hpp"
#include "core/loop/limits.hpp"
#include "core/loop/throughput.hpp"
#include "core/loop/trainer.hpp"

namespace dshost {

enum class Outcome : uint8_t { kGoesOn, kFinished, kSuspended };

class FitLoop {
 public:
  struct Parts {
    Context& context;
    const Network& network;
    Trainer& trainer;
    Loader& loader;
    Evaluator* validation;  // null if there is none
    Checkpointer& checkpointer;
    CheckpointWriter& writer;
    DataFiles& files;
    bool length_may_differ;  // from the one planned in the checkpoint that the run resumes from
  };

  // Plans the run from where its state stands.
  explicit FitLoop(const Parts& parts);

  // Collective. Returns once the last checkpoint is committed.
  Outcome run(bool resumed);

  [[nodiscard]] double samples_per_second() const { return throughput_.steady(); }

 private:
  void plan();
  void train_step();
  [[nodiscard]] bool is_anything_due() const;
  bool settle_step(uint32_t earlier_requests);
  Outcome settle_boundary();
  bool validate_if_due();
  void end_epoch_if_due();
  void record_training_row(uint32_t flags);
  [[nodiscard]] bool is_complete() const;
  void save_if_due(Outcome outcome, bool interrupted);

  Parts parts_;
  Context& context_;
  LoopState& state_;
  Limits limits_;
  std::optional<int64_t> stop_at_step_;
  std::optional<int64_t> epoch_limit_;
  std::optional<int64_t> validate_every_;
  int64_t validate_every_epochs_;
  int64_t log_every_;
  Throughput throughput_;
  std::optional<int64_t> resumable_step_;
  int64_t steps_waited_for_ = 0;  // of those that are checked late
  bool unsaved_ = true;           // something has happened that the last checkpoint lacks
};

}  // namespace dshost
