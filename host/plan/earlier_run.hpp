// A job's default run directory is named after its settings, and a restarted job reads its config
// files again. If somebody has edited those meanwhile, the job must still find its run.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "host/plan/plan.hpp"

namespace dshost::host {

class EarlierRun {
 public:
  // `draft` is what the request comes to with the config files as they are now.
  EarlierRun(const Request& request, const Plan& draft, const Placement& placement, bool has_agent);

  // With the recorded settings and the directory of the unfinished run that this command began
  // before the restart. Unchanged if there is none, or if the draft leads to it anyway.
  const Request& request() const { return request_; }
  const Names& warnings() const { return warnings_; }

  // Lets a later restart find the run that this start trains in `directory`.
  void leave_trace(const std::filesystem::path& directory) const;

 private:
  [[nodiscard]] std::optional<std::filesystem::path> find_by_trace(
      const std::vector<std::filesystem::path>& others) const;
  void go_on_in(const std::filesystem::path& directory);

  Request request_;
  Names warnings_;
  std::filesystem::path intended_;  // empty unless the directory is named after a job
  std::string command_;             // a hash of the command line
  int attempt_;
  bool is_sole_command_;  // torchrun starts one command, whereas a job's script may hold several
  bool leads_;
};

}  // namespace dshost::host
