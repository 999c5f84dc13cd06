// What a run directory says of its run, as far as that can be read in a fraction of a millisecond.
#pragma once

#include "host/base/text.hpp"
#include "host/status/history.hpp"
#include "host/status/liveness.hpp"

namespace dshost::host::status {

enum class State : uint8_t { kRunning, kQueued, kStopped, kFinished, kFailed, kDead, kUnknown };
// In the same order.
inline Names state_names() {
  return {"running", "queued", "stopped", "finished", "failed", "dead", "unknown"};
}
inline std::string name_of(State state) { return state_names().at(static_cast<size_t>(state)); }

struct Run {
  std::filesystem::path path;
  Liveness liveness;
  // Each is an empty object if its file is missing or damaged.
  json config;
  json summary;
  json invocation;
  json trial;
  json search;
  Names damaged_files;

  State state = State::kUnknown;
  std::string reason;
  std::string command;  // empty for an evaluation of which that is not known
  std::optional<int64_t> step;
  std::optional<int64_t> epoch;
  std::optional<int64_t> planned_steps;
  std::optional<double> steps_per_second;
  std::optional<double> samples_per_second;
  std::optional<double> changed_at;
  Metrics metrics;  // the latest, with those of a finished `dshost test`

  // Whether it has ended before its last step, so that another start would resume it.
  [[nodiscard]] bool is_interrupted() const {
    return state != State::kRunning && state != State::kFinished;
  }
  [[nodiscard]] std::string model() const;
  [[nodiscard]] std::optional<double> seconds_left() const;
  // config.json, and the hyperparameters of a dshost.Trainer.
  [[nodiscard]] json settings() const;
  // The best value in a digest, if the run's options or the metric's name say which way is better.
  [[nodiscard]] std::optional<Point> best(const std::string& metric, const Digest& digest) const;
  // The members that the JSON of all three commands has.
  [[nodiscard]] json describe() const;
};

// A damaged run is read as far as it can be, and never throws.
std::vector<Run> read_runs(const std::vector<std::filesystem::path>& paths, const LifeProbe& probe);

// Makes kQueued of those that SLURM will start again. It waits for squeue only as long as a table
// can afford.
void mark_queued(std::vector<Run>& runs);

// By how much the clocks of a cluster may disagree. A wrong time zone makes it hours. A table,
// which should not wait for every run that died today, allows for less.
inline constexpr std::chrono::hours kSkew{24};
inline constexpr std::chrono::minutes kSkewInTables{5};

}  // namespace dshost::host::status
