// Where a rerun of one step starts. It only reads the run's directory.
#pragma once

#include "core/resume/start.hpp"

namespace dshost {

struct RerunUses {
  const StartConfig& config;
  const Ranks& ranks;  // just one
  const RunRecords& records;
};

std::optional<store::Checkpoint> last_checkpoint_before(int64_t step, const Job& job,
                                                        const Ranks& ranks);

// From that checkpoint, or else from step 0. Like a resume, it refuses
// data or settings that the run did not have.
StartPlan plan_rerun(const RerunUses& uses, std::optional<store::Checkpoint> checkpoint,
                     const nlohmann::json& conditions, DataFiles& files);

}  // namespace dshost
