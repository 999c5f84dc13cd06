// Forks this process's ranks and watches them until the last has ended.
#pragma once

#include <functional>
#include <vector>

#include "host/base/signals.hpp"
#include "host/launch/rendezvous.hpp"
#include "host/launch/run_directory.hpp"
#include "host/plan/plan.hpp"
#include "host/watch/failure_notes.hpp"
#include "host/watch/postmortem.hpp"

namespace dshost::host {

// Each is called once.
struct Milestones {
  std::function<void()> on_beginning;  // rank 0 has accepted the directory
  std::function<void()> on_work;  // the ranks are past their set-up, and so have something to lose
};

// Returns how the ranks ended, in the order in which they did. None is left, even if it throws.
std::vector<RankEnd> supervise_ranks(const Plan& plan, RunDirectory& directory,
                                     Rendezvous rendezvous, const StopSignals& signals,
                                     FailureNotes& notes, const Milestones& milestones);

}  // namespace dshost::host
