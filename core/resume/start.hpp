// Decides where a training run starts from, and then makes the directory that run's.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "core/data/data_files.hpp"
#include "core/model/saved_weights.hpp"
#include "core/resume/checkpoint_writer.hpp"
#include "core/resume/replicas.hpp"

namespace dshost {

// It is alike on all ranks.
struct StartPlan {
  bool already_finished = false;
  std::optional<store::Checkpoint> checkpoint;  // nothing for a start from step 0
  nlohmann::json conditions;                    // with what a resume carries over
  bool length_may_differ = false;  // a setting that has a say in the number of steps has changed
  bool order_differs = false;
};

// All of it is collective. Nothing of an earlier run in the directory is moved or lost until
// `claim`.
class Start {
 public:
  struct Uses {
    const Job& job;
    const StartConfig& config;
    const Limits& limits;
    const Ranks& ranks;
    const Plugins& plugins;
    const RunRecords& records;
    CheckpointWriter& writer;
  };

  // Has replicas put back what the directory has lost. An empty one is claimed at once, so that a
  // failure in opening the data is recorded there.
  explicit Start(const Uses& uses);

  // Before the data is opened: those of the checkpoint that `plan` will name, or of --init-from.
  void open_saved_weights(SavedWeights& saved);

  // Refuses a start that would change the run unasked. With `reopens_finished`, a run that has
  // already finished resumes from its last checkpoint.
  StartPlan plan(const nlohmann::json& conditions, DataFiles& files, bool reopens_finished = false);

  // Fits a state just restored from the plan's checkpoint to this invocation's settings.
  void adapt(const StartPlan& plan, LoopState& state) const;

  // From here on, the plan's checkpoint is the copy in this run's directory. A run without
  // one dates from its first attempt, which may have died before any save.
  void claim(StartPlan& plan, TimeSpent& time) const;

 private:
  [[nodiscard]] bool is_automatic() const;
  [[nodiscard]] std::optional<nlohmann::json> finished_summary() const;
  std::optional<store::Checkpoint>& find_checkpoint();
  StartPlan look(const nlohmann::json& conditions, bool reopens_finished);
  void refuse_changes(const std::string& changes, const std::string& origin) const;
  void refuse_limit_behind(const LoopState& state, const std::string& origin) const;
  [[nodiscard]] bool limits_differ(const store::CheckpointInfo& saved) const;

  Uses uses_;
  Restored restored_;
  bool has_claimed_ = false;
  bool has_looked_ = false;
};

}  // namespace dshost
