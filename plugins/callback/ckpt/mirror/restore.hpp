// Brings back from the mirror what a run directory lacks.
#pragma once

#include <set>

#include "declared_files.hpp"
#include "search.hpp"

namespace dshost::ckpt {

using Warn = std::function<void(const std::string&)>;

struct RestoreRequest {
  Seeker seeker;
  std::filesystem::path run_dir;
  std::filesystem::path target;  // an empty folder, as dsh_restore has it
  std::filesystem::path scratch;
  bool resumes_from_best = false;
  // What is wrong with the checkpoint in a folder, if anything.
  std::function<std::optional<std::string>(const std::filesystem::path&)> find_fault;
  Warn inform;
  Warn warn;
  DeclaredFiles declared;
};

// Fills the target with the whole run, if the directory is lost or the run went on in another; or
// else with the checkpoint and records that mend the directory, if it needs any. Returns the steps
// of the mirror's later checkpoints that the run must not use.
std::set<int64_t> fetch_run(Destination& destination, Found found, const RestoreRequest& request);

}  // namespace dshost::ckpt
