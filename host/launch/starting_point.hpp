// `--resume never` and `--resume PATH` say how a run begins. Once it has, a restart by dshost or by
// a scheduler must go on from the run's own checkpoints.
#pragma once

#include "core/job/resume_from.hpp"
#include "host/plan/plan.hpp"

namespace dshost::host {

class StartingPoint {
 public:
  // It moves on at once if a scheduler or torchrun has started this job again, and this command of
  // it had begun its run. `agents` are those of the whole job.
  StartingPoint(const Plan& plan, std::filesystem::path directory, Names agents);

  const ResumeFrom& resume() const { return resume_; }
  // Call it once rank 0 has accepted the directory, so that a requeue can tell.
  void record() const;
  // For a run that is known to have begun in this directory.
  void move_to_newest();

 private:
  bool is_recorded(const std::string& starter) const;
  bool is_requeued(const Placement& placement) const;

  bool is_fit_;
  ResumeFrom resume_;
  std::filesystem::path directory_;
  Names starters_;  // torchrun's agents, and the job's id
};

}  // namespace dshost::host
