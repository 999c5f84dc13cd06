#include "host/restart.hpp"

#include <xxhash.h>

#include <fstream>

#include "core/job.hpp"
#include "core/store/durable_file.hpp"
#include "core/store/run_files.hpp"
#include "host/error.hpp"

namespace dshost::host {
namespace {

constexpr const char* kBeginningsFile = ".job";

// A job's script may run several commands in one directory, each from its own starting point.
// Empty if there is nothing to remember.
std::string beginning_of(const Plan& plan) {
  const std::string& job = plan.topology.placement.job_id;
  const std::string& resume = plan.settings.text("resume");
  if (plan.command != "fit" || job.empty() || resume == "auto") return "";
  return std::to_string(XXH3_64bits(resume.data(), resume.size())) + " " + job;
}

bool is_recorded(const std::string& beginning, const RunDirectory& directory) {
  std::ifstream file(directory.path() / kBeginningsFile);
  for (std::string line; std::getline(file, line);) {
    if (line == beginning) return true;
  }
  return false;
}

}  // namespace

void resume_from_newest(Plan& plan, const RunDirectory& directory) {
  // Until the run has a checkpoint or a result of its own, one that the user named is the newest.
  const bool keeps_named = is_path(plan.settings.text("resume")) &&
                           !exists(directory.path() / kCheckpointsFolder / "last") &&
                           !exists(directory.path() / kModelFile);
  if (plan.command == "fit" && !keeps_named) plan.settings.set("resume", std::string("auto"));
}

void record_beginning(const Plan& plan, const RunDirectory& directory) {
  const std::string beginning = beginning_of(plan);
  if (beginning.empty() || is_recorded(beginning, directory)) return;
  const std::filesystem::path path = directory.path() / kBeginningsFile;
  if (!(std::ofstream(path, std::ios::app) << beginning << '\n').flush()) {
    throw_errno(("cannot write " + path.string()).c_str());
  }
  store::sync_path(path);
}

void resume_after_requeue(Plan& plan, const RunDirectory& directory) {
  const std::string beginning = beginning_of(plan);
  if (!plan.topology.placement.restarted || beginning.empty()) return;
  // Where there is no run, `auto` differs only in looking for one that was lost with its directory.
  if (plan.settings.text("resume") == "never" && !exists(directory.path() / kRunIdFile) &&
      !exists(directory.path() / kCheckpointsFolder) && !exists(directory.path() / kSummaryFile)) {
    record_beginning(plan, directory);
  }
  if (is_recorded(beginning, directory)) resume_from_newest(plan, directory);
}

}  // namespace dshost::host
