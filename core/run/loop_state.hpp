// Where a run stands. It is alike on all ranks, and a checkpoint's manifest holds it.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>
#include <vector>

namespace dshost {

using Row = std::map<std::string, double>;

struct ScheduleState {
  int64_t updates = 0;
  int64_t total = 0;
};

inline double unix_seconds(std::chrono::system_clock::time_point time) {
  return std::chrono::duration<double>(time.time_since_epoch()).count();
}

// Over all of a run's starts, by rank 0's clock. Steps that a failure undoes are forgotten with the
// rest of the state, though their time has passed.
struct TimeSpent {
  double began_at = unix_seconds(std::chrono::system_clock::now());
  double kept_step_seconds = 0;

  // The clocks of the run's nodes may disagree.
  [[nodiscard]] double wall_seconds() const {
    return std::max(unix_seconds(std::chrono::system_clock::now()) - began_at, kept_step_seconds);
  }
};

// One build of a plugin that has taken part in the run.
struct PluginBuild {
  std::string name;
  std::string kind;
  std::string version;
  std::string hash;
  int64_t from_step = 0;  // the updates that were done before it came
};

// All that decides what the loop does next. What is still due is part of it, so that a boundary
// which a stop has cut short is completed after the resume.
struct Position {
  int64_t step = 0;
  int64_t epoch = 0;
  int64_t validated_step = -1;
  bool epoch_started = false;
  bool epoch_end_due = false;
  bool validation_due = false;
  bool logs_row = false;  // it comes before any save, so no checkpoint holds it
  bool has_unlogged_steps = false;
  bool stopped_early = false;
  bool is_at_its_limit = false;  // by a routine's word, which it gives again after a resume
};

struct LoopState : Position {
  int64_t samples = 0;
  int64_t epoch_step = 0;
  int64_t cursor = 0;  // the sampler's
  double loss_weight = 0;

  uint32_t requests = 0;
  uint32_t held_requests = 0;  // known to all ranks, and due after the next step

  double loss_scale = 1;
  int64_t updates_at_this_scale = 0;
  int64_t skipped_steps = 0;
  int64_t skipped_in_a_row = 0;
  std::map<std::string, std::vector<double>> recent;  // losses and norms, to tell a spike by

  // Equal runs differ in these, so they are saved apart from the rest, as the `course`.
  TimeSpent time;
  int64_t faulty_attempts = 0;
  std::vector<PluginBuild> plugins;  // oldest first

  std::map<std::string, ScheduleState> schedules;  // by scope
  Row step_values;                                 // the last step's rates and norms
  Row last_metrics;
  std::set<std::string> inexact;  // what has made any part of the run round differently each time
};

void to_json(nlohmann::json& json, const PluginBuild& build);
void from_json(const nlohmann::json& json, PluginBuild& build);

void to_json(nlohmann::json& json, const LoopState& state);
void from_json(const nlohmann::json& json, LoopState& state);

nlohmann::json course_of(const LoopState& state);
void restore_course(const nlohmann::json& course, LoopState& state);

}  // namespace dshost
