// The plugins that keep a copy of the run somewhere else.
#pragma once

#include "core/resume/run_records.hpp"
#include "core/run/plugins.hpp"

namespace dshost {

// Known on rank 0 only.
struct Restored {
  // The one to resume from, if it has been verified on the way.
  std::optional<store::Checkpoint> checkpoint;
  // A restarted job got back the run that it had begun from --resume PATH, and goes on with that.
  bool replaces_named_start = false;
};

// Collective. Lets a plugin that holds a copy of the run put back what its directory has lost.
Restored restore_from_replicas(const Job& job, const Plugins& plugins, const RunRecords& records,
                               const ResumeFrom& resume, const Limits& limits);

// Collective. The run had already finished, so they send what their copies still lack.
void let_replicas_catch_up(const Plugins& plugins);

}  // namespace dshost
