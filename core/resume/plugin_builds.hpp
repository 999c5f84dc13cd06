// Which builds of its plugins a run was trained with. A hash cannot tell a harmless rebuild from
// another forward pass, so a change is reported and recorded, and does not stop a requeued job.
#pragma once

#include <vector>

#include "core/job/job.hpp"
#include "core/run/loop_state.hpp"
#include "core/run/metric_log.hpp"
#include "core/run/ranks.hpp"
#include "core/store/checkpoint.hpp"

namespace dshost {

// Adds the job's plugins to the state's list, where they are new or have changed. A changed model
// also shows in the next row of metrics.
void record_plugin_builds(const Job& job, const Ranks& ranks, LoopState& state, MetricLog& metrics);

// For each callback that saved state in the checkpoint, and that this start has left out.
void warn_of_state_left_behind(const Job& job, const Ranks& ranks, const LoopState& state,
                               const store::Checkpoint& checkpoint);

// For an evaluation. Warns if the model or the data plugin is not the build that `trained` names.
std::vector<PluginBuild> compare_with_trained_builds(const Job& job, const Ranks& ranks,
                                                     const std::vector<PluginBuild>& trained);

// Copies the plugins that did not come with dshost into the run, and lists them there.
void keep_own_plugins(const Job& job);

}  // namespace dshost
