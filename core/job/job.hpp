// What the host hands to the core library in each rank. The two ship together, so this is no ABI.
#pragma once

#include <dshost/accelerator.h>

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "core/job/declared_file.hpp"
#include "core/job/rank_status.hpp"
#include "core/job/services.hpp"

namespace dshost {

inline constexpr int kExitFinished = 0;
inline constexpr int kExitFailed = 1;
inline constexpr int kExitUsage = 2;
inline constexpr int kExitSuspended = 75;

// Loaded but not yet created.
struct JobPlugin {
  std::string name;
  std::string kind;
  // The prefix of its options: its name, or "model", "optim", "sched", and for a model with
  // several optimizers "optim.NAME" and "sched.NAME".
  std::string scope;
  nlohmann::json manifest;
  const dsh_plugin* table = nullptr;
  const dsh_host* host = nullptr;
  std::string version;  // empty if its manifest gives none
  std::string hash;     // of its file
  // Empty if it came with dshost, or if it runs a model's file, which is not copied into the run.
  std::filesystem::path own_file;
};

struct Job {
  int32_t command = 0;                // DSH_FIT, ...
  std::optional<int64_t> rerun_step;  // of `dshost rerun`, which plugins take for DSH_FIT

  // Flat, by full name ("ckpt.every"), typed, null if unset: config.json's contents.
  nlohmann::json settings;
  // The subset that decides the trained weights, with the names of the plugins that do
  // ("model", "strategy", ...). A resume compares it with the checkpoint's.
  nlohmann::json result_settings;
  // The subset that all nodes of a job must share: all but those that say how one node finds its
  // plugins and its place.
  nlohmann::json shared_settings;

  // Both stay with their directories if those are moved, and are valid only in this process.
  std::filesystem::path run_dir;
  // Where this command writes: run_dir, or run_dir/COMMAND when evaluating a training run.
  std::filesystem::path output_dir;
  std::filesystem::path output_name;         // absolute, as it was at the start
  std::vector<DeclaredFile> declared_files;  // by all plugins in reach, each path once

  int32_t rank = 0;
  int32_t world_size = 1;
  int32_t local_rank = 0;
  int32_t local_size = 1;
  dsh_rendezvous rendezvous{};

  // The accelerator first, the model second, then the rest in the order in which they were named.
  std::vector<JobPlugin> plugins;
  const dsh_host* host = nullptr;  // for the core's own messages and errors
  Services* services = nullptr;

  RankStatus* status = nullptr;
  const std::atomic<int32_t>* stop_signal = nullptr;  // shared by this node's ranks; 0 if none
  bool is_restart = false;  // a scheduler or launcher has started this job before
  bool is_guest = false;    // the process is another program's, and outlives the run
  bool is_scratch = false;  // the guest's caller deletes the directory unless the run is stopped
};

// The core's one export. It returns the exit status, having recorded any failure in job.status
// for the launcher to report. Unless the job is a guest, the caller then ends the process without
// running destructors.
inline constexpr const char* kCoreEntryName = "dshost_core_run";
using CoreEntry = int(const Job& job);

}  // namespace dshost
