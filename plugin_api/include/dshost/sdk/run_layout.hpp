// The files that dshost itself keeps in a run directory. Plugins declare theirs in their manifests;
// see dshost/directory.h. Needs no LibTorch.
#pragma once

#include <dshost/replica.h>

#include <filesystem>
#include <initializer_list>

namespace dshost {

inline constexpr const char* kRunIdFile = DSH_RUN_ID_FILE;
inline constexpr const char* kLockFile = ".lock";
inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kSummaryFile = "summary.json";
inline constexpr const char* kModelFile = "model.safetensors";
inline constexpr const char* kPredictedTensorsFile = "predictions.safetensors";
inline constexpr const char* kPredictedTextsFile = "predictions.jsonl";
inline constexpr const char* kCheckpointsFolder = "checkpoints";
inline constexpr const char* kLogsFolder = "logs";
inline constexpr const char* kSetAsideFolder = "set-aside";

// Links in the folder of checkpoints.
inline constexpr const char* kLastLink = "last";
inline constexpr const char* kBestLink = "best";

// In a checkpoint's own folder.
inline constexpr const char* kCheckpointManifestFile = "manifest.json";

// Whether a training run has begun there. A copy made with `*` has lost the hidden id.
inline bool holds_a_run(const std::filesystem::path& directory) {
  std::error_code unreadable;
  for (const char* name : {kRunIdFile, kCheckpointsFolder, kModelFile}) {
    if (std::filesystem::exists(directory / name, unreadable)) return true;
  }
  return false;
}

}  // namespace dshost
