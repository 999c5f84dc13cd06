// Where the run stands, and how much of that plugins and the launcher have been told.
#pragma once

#include <dshost/run.h>

#include <vector>

#include "core/run/events.hpp"
#include "core/run/loop_state.hpp"

namespace dshost {

class Progress {
 public:
  explicit Progress(RankStatus& status) : status_(&status) {}

  void publish() {
    published.step = state.step;
    published.epoch = state.epoch;
    published.samples = state.samples;
    published.epoch_step = state.epoch_step;
    status_->step.store(state.step, std::memory_order_relaxed);
    status_->epoch.store(state.epoch, std::memory_order_relaxed);
    status_->samples.store(state.samples, std::memory_order_relaxed);
    status_->planned_steps.store(published.planned_steps, std::memory_order_relaxed);
  }

  // Adds a row to the run's history.
  void publish_row(Events& events, int32_t split, const Row& row, uint32_t flags) {
    std::vector<const char*> names;
    std::vector<double> values;
    for (const auto& [name, value] : row) {
      names.push_back(name.c_str());
      values.push_back(value);
      // Timings differ between ranks and between equal runs, so no decision may rest on them.
      if (!name.starts_with("time/")) state.last_metrics[name] = value;
    }
    events.emit({.type = DSH_EVENT_METRICS,
                 .flags = flags,
                 .split = split,
                 .metric_count = row.size(),
                 .metric_names = names.data(),
                 .metric_values = values.data()});
  }

  LoopState state;
  dsh_progress published{.size = DSH_PROGRESS_SIZE};

 private:
  RankStatus* status_;
};

}  // namespace dshost
