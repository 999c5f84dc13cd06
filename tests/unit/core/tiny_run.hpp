// Runs the core in this process, without a host, on plugins of the tests' own.
//
// The model has one weight w, which starts at 0. Sample k has the loss (w x - 3 x)², where x is
// input_of(k). The optimizer is plain gradient descent.
#pragma once

#include <dshost/callback.h>

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "core/run/config.hpp"
#include "core/run/loop_state.hpp"

namespace dshost {

inline double input_of(int64_t key) { return static_cast<double>(key % 5 + 1) / 4; }

struct TinyRun {
  // Ten samples in steps of four, in order, for two epochs at a rate of 0.1.
  TinyRun();
  TinyRun(const TinyRun&) = delete;
  TinyRun& operator=(const TinyRun&) = delete;
  ~TinyRun();

  // Trains, or resumes in the same directory. Returns the exit status, and throws what fails it.
  int fit();

  // Has a plugin make a request at an event, when the run is at that step.
  void request_at(int32_t event, int64_t step, uint32_t bits, int32_t from = DSH_FROM_ALL_RANKS);

  [[nodiscard]] std::vector<int64_t> checkpoints() const;
  [[nodiscard]] std::vector<double> series(const std::string& metric) const;

  Config config;
  int64_t samples = 10;
  int64_t validation_samples = 4;
  std::set<int64_t> weightless;  // training samples whose label is ignored
  std::set<int64_t> poisoned;    // training samples that are NaN
  std::vector<std::function<void(const dsh_event&, const dsh_run&)>> listeners;

  // What came of it. The history goes on across resumes, with a word for each event that matters,
  // such as "step 3", "row 3", "val 3", "closing val 3", "epoch 1" or "save 3".
  std::vector<std::string> history;
  std::vector<Row> rows;
  std::string log;
  LoopState state;
  float weight = 0;

  std::filesystem::path directory;
};

}  // namespace dshost
