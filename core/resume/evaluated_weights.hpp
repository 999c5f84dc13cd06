// Decides which weights `validate`, `test` and `predict` take.
#pragma once

#include <filesystem>
#include <optional>

#include "core/resume/run_records.hpp"
#include "core/run/ranks.hpp"

namespace dshost {

struct EvaluatedWeights {
  // A checkpoint or a file. It is empty for those of --init-from, and for untrained ones.
  std::filesystem::path path;
  int64_t step = 0;
  int64_t epoch = 0;
  std::vector<PluginBuild> plugins;  // those that trained them, if that is known
  // Rank 0 holds it until all ranks have read it, so that a live run does not delete it meanwhile.
  std::optional<store::Checkpoint> checkpoint;
};

// Collective. `in_a_run` says that the directory holds a training run.
EvaluatedWeights find_evaluated_weights(const Ranks& ranks, const RunRecords& records,
                                        const StartConfig& config, bool in_a_run);

}  // namespace dshost
