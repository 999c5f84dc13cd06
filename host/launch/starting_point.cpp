#include "host/launch/starting_point.hpp"

#include <fstream>

#include "core/store/durable_file.hpp"
#include "host/base/error.hpp"
#include "host/base/host_files.hpp"

namespace dshost::host {
namespace {

// A job's script may run several commands in one directory, each from its own starting point.
std::string beginning_of(const ResumeFrom& resume, const std::string& starter) {
  return hash_text(resume.text()) + " " + starter;
}

}  // namespace

StartingPoint::StartingPoint(const Plan& plan, std::filesystem::path directory, Names agents)
    : is_fit_(plan.command == "fit"),
      resume_(plan.settings.text("resume")),
      directory_(std::move(directory)),
      starters_(std::move(agents)) {
  if (!is_fit_ || resume_.is_auto()) return;
  const Placement& placement = plan.topology.placement;
  // Any agent will do, since a node that has just joined may hold rank 0.
  const auto began = [&](const std::string& agent) { return is_recorded(agent); };
  const bool goes_on = std::ranges::any_of(starters_, began) || is_requeued(placement);
  if (!placement.job_id.empty()) starters_.push_back(placement.job_id);
  if (!goes_on) return;
  // The agents that are new now may be the only ones left at the next restart.
  if (placement.process == 0) record();
  move_to_newest();
}

bool StartingPoint::is_recorded(const std::string& starter) const {
  std::ifstream file(directory_ / kBeginningsFile);
  for (std::string line; std::getline(file, line);) {
    if (line == beginning_of(resume_, starter)) return true;
  }
  return false;
}

bool StartingPoint::is_requeued(const Placement& placement) const {
  if (placement.restarts == 0 || placement.job_id.empty()) return false;
  // Where there is no run, `auto` differs only in looking for one that was lost with its directory.
  return is_recorded(placement.job_id) || (resume_.is_never() && !holds_a_run(directory_));
}

void StartingPoint::record() const {
  if (!is_fit_ || resume_.is_auto()) return;
  std::string lines;
  for (const std::string& starter : starters_) {
    if (!is_recorded(starter)) lines += beginning_of(resume_, starter) + "\n";
  }
  if (lines.empty()) return;
  const std::filesystem::path path = directory_ / kBeginningsFile;
  if (!(std::ofstream(path, std::ios::app) << lines).flush()) {
    throw_errno(("cannot write " + path.string()).c_str());
  }
  store::sync_path(path);
}

void StartingPoint::move_to_newest() {
  // Until the run has a checkpoint or a result of its own, one that the user named is the newest.
  const bool keeps_named = resume_.is_path() &&
                           !exists(directory_ / kCheckpointsFolder / kLastLink) &&
                           !exists(directory_ / kModelFile);
  if (is_fit_ && !keeps_named) resume_ = ResumeFrom();
}

}  // namespace dshost::host
