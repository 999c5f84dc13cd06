// The core's settings by type, in one struct for each part that they steer. core/options.cpp
// declares and explains them, and the host has checked them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/job/resume_from.hpp"
#include "core/run/limits.hpp"

namespace dshost {

struct Job;

enum class Precision : uint8_t { kFp32, kBf16, kFp16 };
enum class Wish : uint8_t { kAuto, kOn, kOff };

struct OptimizerConfig {
  std::string name;  // empty for a model's only one
  int32_t pass = 0;
  std::string scope = "optim";  // of its plugin
  std::string schedule_scope = "sched";
  double rate = 0;
  double layer_decay = 1;
  std::string no_decay;  // patterns of names, between commas
  std::string freeze;
  bool counts_epochs = false;
  std::optional<int64_t> schedule_length;
};

struct ModelConfig {
  bool trains = true;
  bool is_routine = false;  // see dshost/routine.h
  Precision precision = Precision::kFp32;
  bool recomputes = false;
  bool is_invariant = false;
  std::vector<OptimizerConfig> optimizers;
  std::vector<std::string> losses;  // a step makes one pass over its batches for each
};

struct DataConfig {
  int64_t batch_size = 1;
  int64_t accumulate = 1;
  std::optional<int64_t> global_batch_size;
  bool shuffle = false;
  std::optional<int64_t> subset;
  bool drop_last = false;
  std::optional<int64_t> frames;
  int64_t grid = 1;
  bool rising = false;
  std::optional<int64_t> prefetch;
  bool is_invariant = false;
  std::optional<std::string> mix;  // NAME=WEIGHT, between commas
  std::optional<double> balance_sources;
  std::optional<double> balance_classes;
  std::optional<int64_t> epoch_samples;
};

struct StepConfig {
  std::optional<double> first_loss_scale;  // only with fp16
  int64_t loss_scale_window = 1;
  std::optional<double> clip_norm;
  bool skips_non_finite = false;
  Wish late_checks = Wish::kAuto;
  Wish replay = Wish::kAuto;
  double timeout = 0;
  uint64_t seed = 0;
  bool rechecks = false;
  bool skips_spikes = false;
  double spike_factor = 1;
  bool is_rerun = false;

  // What needs a look at each step before its update, if anything does.
  [[nodiscard]] std::string inspection() const {
    if (is_rerun) return "a rerun";
    if (rechecks) return "--recheck";
    return skips_spikes ? "--skip-spikes" : "";
  }
};

struct LoopConfig {
  Limits limits;
  std::optional<int64_t> stop_at_step;
  std::optional<int64_t> validate_every;
  std::optional<int64_t> validate_every_epochs = 1;
  bool validates_at_the_end = true;
  bool saves = true;
  int64_t log_every = 1;
  int64_t sanity_batches = 0;
  std::array<BatchLimit, 4> batch_limits;  // by split
};

struct StartConfig {
  ResumeFrom resume;
  bool allows_changes = false;
  std::optional<std::string> init_from;
  bool init_partial = false;
  bool init_fresh_state = false;
};

struct Config {
  uint64_t seed = 0;
  std::optional<int> threads;  // unset leaves the process's number as it is
  std::optional<double> max_time;
  std::optional<std::string> output;  // the file for the model's outputs
  ModelConfig model;
  DataConfig data;
  StepConfig step;
  LoopConfig loop;
  StartConfig start;
};

Config read_config(const Job& job);

// "train", "val", "test" or "predict".
inline std::string split_name(int32_t split) {
  return std::array{"train", "val", "test", "predict"}.at(split);
}

}  // namespace dshost
