// How every command ends, short of a failure.
#pragma once

#include "core/job.hpp"
#include "core/loop/run_directory.hpp"

namespace dshost {

// Collective. Writes summary.json, tells the listeners, and returns the exit status.
inline int conclude(Context& context, const RunDirectory& directory, bool finished,
                    const nlohmann::json& summary) {
  if (context.leads()) directory.write_summary(finished ? "finished" : "stopped", summary);
  context.ranks().barrier();
  context.events.emit(
      {.type = DSH_EVENT_RUN_END, .flags = finished ? 0 : uint32_t{DSH_FLAG_SUSPENDED}});
  return finished ? kExitFinished : kExitSuspended;
}

}  // namespace dshost
