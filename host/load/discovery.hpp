// Asks a scheduler's plugin where this process stands; see dshost/cluster.h.
#pragma once

#include "host/plan/plan.hpp"

namespace dshost::host {

// The first answer of the plan's cluster plugins, or a process on its own. Runs their code.
// To a `known` placement they add only the job's id, which outlasts a requeue.
Placement discover_placement(const Plan& plan, const std::optional<Placement>& known);

}  // namespace dshost::host
