// What a rank is doing, where its launcher can see it.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string_view>

namespace dshost {

enum class Activity : uint8_t {
  kStarting,
  kConnecting,
  kOpeningData,
  kBuilding,
  kRestoring,
  kLoadingBatch,
  kForward,
  kBackward,
  kWaitingForRanks,
  kUpdating,
  kEvaluating,
  kSaving,
  kHandlingEvent,
  kFinishing
};

// CLOCK_MONOTONIC, which all processes of a node share.
inline int64_t monotonic_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// One rank's page in memory shared with the launcher, which outlives a crash of the rank.
struct RankStatus {
  static constexpr int32_t kNoPlugin = -1;

  std::atomic<Activity> activity{Activity::kStarting};
  std::atomic<int32_t> plugin{kNoPlugin};  // index in Job::plugins of the one now running
  std::atomic<int64_t> step{0};
  std::atomic<int64_t> epoch{0};
  std::atomic<int64_t> samples{0};
  std::atomic<int64_t> planned_steps{0};  // 0 if unknown
  // With the other ranks, or alone. Long work outside the steps shows by them that it goes on.
  std::atomic<int64_t> meetings{0};
  // Rank 0 has accepted the directory and written config.json: a failure now belongs in
  // summary.json. Before that, the directory's earlier contents must stay as they are.
  std::atomic<bool> began{false};
  std::atomic<int64_t> failed_at_ns{0};  // CLOCK_MONOTONIC; the earliest failure is the cause
  std::array<char, 4096> failure{};

  void record_failure(std::string_view message, int64_t now_ns) {
    failure.fill('\0');
    std::copy_n(message.begin(), std::min(message.size(), failure.size() - 1), failure.begin());
    failed_at_ns = now_ns;
  }
};

}  // namespace dshost
