#include "host/watch/watchdog.hpp"

#include <gtest/gtest.h>

namespace dshost::host {
namespace {

using Seconds = Watchdog::Seconds;

constexpr int kTimeout = 600;
constexpr int kLongTimeout = kTimeout * Watchdog::kLeniency;

class Watching : public testing::Test {
 protected:
  // Whether the rank is taken for frozen at any of these seconds, in each of which it does `work`.
  bool freezes(int seconds, Activity activity, const Effort& work = {}) {
    position.activity = activity;
    for (int second = 0; second < seconds; ++second) {
      effort = {effort.processor_time + work.processor_time, effort.bytes + work.bytes,
                work.is_held, work.sleeps};
      watchdog.look(position, Seconds(1));
      if (watchdog.is_frozen()) return true;
    }
    return false;
  }

  bool freezes_in_busy_step(int seconds) {
    const bool frozen = freezes(seconds, Activity::kForward, {.processor_time = Seconds(1)});
    ++position.samples;
    return frozen;
  }

  Position position;
  Effort effort;
  Watchdog watchdog{Seconds(kTimeout), [this] { return effort; }};
};

TEST_F(Watching, AnIdleRankIsFrozenAfterTheTimeoutThoughItsThreadsPoll) {
  const Effort polling{.processor_time = Seconds(0.002), .bytes = 500};
  EXPECT_FALSE(freezes(kTimeout, Activity::kLoadingBatch, polling));
  EXPECT_TRUE(freezes(5, Activity::kLoadingBatch, polling));
}

TEST_F(Watching, ARankThatComputesReadsOrWaitsForADiskIsOnlySlow) {
  for (const Effort& work : {Effort{.processor_time = Seconds(0.05)}, Effort{.bytes = 10'000},
                             Effort{.is_held = true}}) {
    EXPECT_FALSE(freezes(2 * kLongTimeout, Activity::kLoadingBatch, work));
  }
  EXPECT_TRUE(freezes(kTimeout + 5, Activity::kLoadingBatch));
}

TEST_F(Watching, ARankThatKeepsMeetingMoves) {
  for (; position.meetings < 3; ++position.meetings) {
    EXPECT_FALSE(freezes(kTimeout - 5, Activity::kEvaluating));
  }
}

TEST_F(Watching, ASaveOrASleepMayTakeLonger) {
  EXPECT_FALSE(freezes(kLongTimeout, Activity::kSaving));
  EXPECT_TRUE(freezes(5, Activity::kSaving));
  EXPECT_FALSE(freezes(kLongTimeout, Activity::kHandlingEvent, {.sleeps = true}));
  EXPECT_TRUE(freezes(5, Activity::kHandlingEvent, {.sleeps = true}));
}

TEST_F(Watching, ABusyStepIsFrozenOnceItFarOutlastsTheEarlierOnes) {
  EXPECT_FALSE(freezes_in_busy_step(2));
  EXPECT_TRUE(freezes_in_busy_step(kLongTimeout + 5));
}

TEST_F(Watching, StepsThatAreSlowFromTheFirstAreLeftAlone) {
  EXPECT_FALSE(freezes(2, Activity::kRestoring));
  position.samples = 1000;
  EXPECT_FALSE(freezes_in_busy_step(2 * kLongTimeout));
  EXPECT_FALSE(freezes_in_busy_step(3 * kLongTimeout));
}

TEST_F(Watching, TimeInWhichTheLauncherWasSuspendedDoesNotCount) {
  EXPECT_FALSE(freezes(2, Activity::kForward));
  watchdog.look(position, std::chrono::hours(8));
  EXPECT_FALSE(watchdog.is_frozen());
}

}  // namespace
}  // namespace dshost::host
