// What a run directory already holds, and the files in it that the core writes. Rank 0 only.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "core/loop/context.hpp"
#include "core/store/checkpoint_store.hpp"

namespace dshost {

class RunDirectory {
 public:
  explicit RunDirectory(const Context& context);

  // The summary of the training run here, if that has finished.
  [[nodiscard]] std::optional<nlohmann::json> finished_summary() const;

  // The verified checkpoint that --resume names, or for `auto` the newest that will do.
  [[nodiscard]] std::optional<store::Checkpoint> find_checkpoint() const;

  // The newest that verifies, even if it holds only weights.
  [[nodiscard]] std::optional<store::Checkpoint> newest_checkpoint() const;

  [[nodiscard]] bool resumes_by_name() const;
  // A setting of the training run here, or null.
  [[nodiscard]] nlohmann::json recorded_setting(const char* name) const;
  [[nodiscard]] bool is_unused() const;

  // Makes the directory that of a run which starts afresh or from `checkpoint`, and returns the
  // run's id. Whatever that would overwrite moves to set-aside/. A checkpoint from elsewhere is
  // copied in, so that the run can resume here from its first moment.
  [[nodiscard]] std::string claim_for_training(const store::Checkpoint* checkpoint) const;
  void claim_for_evaluation() const;

  // Adds the progress and the latest metrics to `summary`.
  void write_summary(const char* status, nlohmann::json summary) const;

 private:
  [[nodiscard]] std::string settings_text() const;
  [[nodiscard]] bool holds_only_an_earlier_attempt() const;
  [[nodiscard]] bool holds(const store::Checkpoint& checkpoint) const;
  void set_aside_run() const;
  void set_aside_future(int64_t step) const;
  void begin() const;

  const Context* context_;
  std::filesystem::path path_;
  store::CheckpointStore store_;
};

}  // namespace dshost
