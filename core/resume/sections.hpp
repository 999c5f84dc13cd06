// The sections of a checkpoint. docs/reference/checkpoints.md says what each holds.
#pragma once

#include <cstdint>
#include <string>

namespace dshost {

inline constexpr const char* kModelSection = "model";
inline constexpr const char* kTrainingSection = "training";
inline constexpr const char* kOptimizerSection = "optimizer";
inline constexpr const char* kSharedSection = "state";
inline constexpr const char* kIncidentalSection = "incidental";
inline constexpr const char* kRanksSection = "ranks";

// A name in the ranks section.
inline std::string rank_key(int32_t rank, const std::string& key) {
  return std::to_string(rank) + "/" + key;
}

}  // namespace dshost
