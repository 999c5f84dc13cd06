// The names in a run directory that both host and core know.
#pragma once

namespace dshost {

inline constexpr const char* kCheckpointsFolder = "checkpoints";
inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kModelFile = "model.safetensors";
inline constexpr const char* kPredictedTensorsFile = "predictions.safetensors";
inline constexpr const char* kPredictedTextsFile = "predictions.jsonl";
inline constexpr const char* kSummaryFile = "summary.json";

}  // namespace dshost
