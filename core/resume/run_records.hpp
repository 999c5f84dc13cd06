// What a run directory already holds, and the files in it that the core writes. Rank 0 only.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "core/job/job.hpp"
#include "core/run/config.hpp"
#include "core/run/loop_state.hpp"
#include "core/store/checkpoint_store.hpp"

namespace dshost {

// FOLDER/STEM-N for the first N that is free. It makes the folder.
std::filesystem::path unused_path(const std::filesystem::path& folder, const std::string& stem);

class RunRecords {
 public:
  explicit RunRecords(const Job& job);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // The summary of the training run here, if that has finished.
  [[nodiscard]] std::optional<nlohmann::json> finished_summary() const;
  // The same, but only if a command with these limits has nothing to add to that run.
  [[nodiscard]] std::optional<nlohmann::json> complete_summary(const Limits& limits) const;

  // By its summary, which a run lacks while it is live or after it was killed.
  [[nodiscard]] std::optional<int64_t> last_step_begun() const;

  // The verified checkpoint that `resume` names, or for `auto` the newest that will do.
  [[nodiscard]] std::optional<store::Checkpoint> find_checkpoint(const ResumeFrom& resume) const;
  // The newest that verifies, even if it holds only weights.
  [[nodiscard]] std::optional<store::Checkpoint> newest_checkpoint() const;
  // A setting of the training run here, or null.
  [[nodiscard]] nlohmann::json recorded_setting(const char* name) const;

  // Whether a new run would overwrite nothing.
  [[nodiscard]] bool is_empty() const;

  // Makes the directory that of a run which starts afresh or from `checkpoint`, and returns the
  // run's id. Whatever that would overwrite moves to set-aside/. A checkpoint from elsewhere is
  // copied in, so that the run can resume here from its first moment.
  [[nodiscard]] std::string claim_for_training(const store::Checkpoint* checkpoint) const;
  // When the run first did that, in Unix time.
  [[nodiscard]] double claimed_at() const;
  void claim_for_evaluation() const;

  // Adds the progress and the latest metrics to `summary`.
  void write_summary(const char* status, const LoopState& state, nlohmann::json summary) const;

 private:
  using Names = std::vector<std::string>;

  // Of `own` and the files that plugins declare, those that are in `folder`. No others are ever
  // moved: the directory may hold the user's own files.
  [[nodiscard]] Names files_in(const std::filesystem::path& folder, Names own) const;
  [[nodiscard]] Names files_of_training() const;
  [[nodiscard]] std::string settings_text() const;
  [[nodiscard]] bool holds_only_an_earlier_attempt() const;
  [[nodiscard]] bool holds(const store::Checkpoint& checkpoint) const;
  void set_aside_run() const;
  void set_aside_future(int64_t step) const;
  void begin() const;

  const Job* job_;
  Host host_;
  std::filesystem::path path_;
  store::CheckpointStore store_;
};

}  // namespace dshost
