// Where a run stands. It is alike on all ranks, and a checkpoint's manifest holds it whole.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>

namespace dshost {

using Row = std::map<std::string, double>;

struct ScheduleState {
  int64_t updates = 0;
  int64_t total = 0;
};

struct LoopState {
  int64_t step = 0;
  int64_t epoch = 0;
  int64_t samples = 0;
  int64_t epoch_step = 0;
  int64_t cursor = 0;  // the sampler's
  double loss_weight = 0;

  // What remains to be done at this boundary, which a stop can interrupt.
  bool epoch_started = false;
  bool epoch_end_due = false;
  bool validation_due = false;
  bool row_due = false;  // steps were made since the last row of training metrics
  int64_t validated_step = -1;
  uint32_t requests = 0;
  uint32_t held_requests = 0;  // known to all ranks, and due after the next step
  bool stopped_early = false;

  double loss_scale = 1;
  int64_t updates_at_this_scale = 0;
  int64_t skipped_steps = 0;
  int64_t skipped_in_a_row = 0;

  std::map<std::string, ScheduleState> schedules;  // by scope
  Row step_values;                                 // the last step's rates and norms
  Row last_metrics;
  std::set<std::string> inexact;  // what has made any part of the run round differently each time
};

void to_json(nlohmann::json& json, const LoopState& state);
void from_json(const nlohmann::json& json, LoopState& state);

}  // namespace dshost
