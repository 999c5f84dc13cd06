// Forks this process's ranks and watches them until the last has ended.
#pragma once

#include <functional>
#include <vector>

#include "host/bulletin.hpp"
#include "host/plan.hpp"
#include "host/postmortem.hpp"
#include "host/rendezvous.hpp"
#include "host/run_directory.hpp"
#include "host/signals.hpp"

namespace dshost::host {

// Returns how the ranks ended, in the order in which they did. None is left, even if it throws.
// `on_work` is called once the ranks are past their set-up, and so have something to lose.
std::vector<RankEnd> supervise_ranks(const Plan& plan, RunDirectory& directory,
                                     Rendezvous rendezvous, const StopSignals& signals,
                                     Bulletin& bulletin, const std::function<void()>& on_work);

}  // namespace dshost::host
