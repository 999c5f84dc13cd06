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

bool has_starting_point(const Plan& plan) {
  return plan.command == "fit" && plan.settings.text("resume") != "auto";
}

// A job's script may run several commands in one directory, each from its own starting point.
// `starter` is the job's id, or one of torchrun's agents.
std::string beginning_of(const Plan& plan, const std::string& starter) {
  const std::string& resume = plan.settings.text("resume");
  return std::to_string(XXH3_64bits(resume.data(), resume.size())) + " " + starter;
}

Names read_beginnings(const RunDirectory& directory) {
  std::ifstream file(directory.path() / kBeginningsFile);
  Names lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

bool has_begun(const Plan& plan, const RunDirectory& directory) {
  const Names recorded = read_beginnings(directory);
  const auto began = [&](const std::string& starter) {
    return contains(recorded, beginning_of(plan, starter));
  };
  // Any agent will do, since a node that has just joined may hold rank 0.
  if (std::ranges::any_of(plan.agents, began)) return true;
  const Placement& placement = plan.topology.placement;
  if (placement.restarts == 0 || placement.job_id.empty()) return false;
  // Where there is no run, `auto` differs only in looking for one that was lost with its directory.
  return began(placement.job_id) ||
         (plan.settings.text("resume") == "never" && !exists(directory.path() / kRunIdFile) &&
          !exists(directory.path() / kCheckpointsFolder) &&
          !exists(directory.path() / kSummaryFile));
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
  if (!has_starting_point(plan)) return;
  Names starters = plan.agents;
  if (const auto& job = plan.topology.placement.job_id; !job.empty()) starters.push_back(job);
  const Names recorded = read_beginnings(directory);
  std::string lines;
  for (const std::string& starter : starters) {
    const std::string beginning = beginning_of(plan, starter);
    if (!contains(recorded, beginning)) lines += beginning + "\n";
  }
  if (lines.empty()) return;
  const std::filesystem::path path = directory.path() / kBeginningsFile;
  if (!(std::ofstream(path, std::ios::app) << lines).flush()) {
    throw_errno(("cannot write " + path.string()).c_str());
  }
  store::sync_path(path);
}

void resume_after_requeue(Plan& plan, const RunDirectory& directory) {
  if (!has_starting_point(plan) || !has_begun(plan, directory)) return;
  // The agents that are new now may be the only ones left at the next restart.
  if (plan.topology.placement.process == 0) record_beginning(plan, directory);
  resume_from_newest(plan, directory);
}

}  // namespace dshost::host
