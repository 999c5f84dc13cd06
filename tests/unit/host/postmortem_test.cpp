#include "host/watch/postmortem.hpp"

#include <gtest/gtest.h>

#include <csignal>

namespace dshost::host {
namespace {

RankEnd failed(int rank, int64_t at_ns, int exit_status = kExitFailed) {
  return {.rank = rank, .exit_status = exit_status, .returned = true, .failed_at_ns = at_ns};
}

TEST(RootCause, IsNoneIfEveryRankReturned) {
  EXPECT_FALSE(find_root_cause({{.exit_status = kExitSuspended, .returned = true}}));
}

TEST(RootCause, IsTheEarliestFailureNotTheFirstExit) {
  const auto cause = find_root_cause({failed(0, 20), failed(1, 10, kExitUsage)});
  EXPECT_EQ(cause->rank, 1);
  EXPECT_EQ(cause->exit_status, kExitUsage);
}

TEST(RootCause, OfBadUsageNamesItsRankOnlyIfRankZeroDidNotShareIt) {
  RankEnd leader = failed(0, 20, kExitUsage);
  RankEnd other = failed(1, 10, kExitUsage);
  leader.failure = other.failure = "no tea";
  EXPECT_EQ(find_root_cause({other, leader})->report, "no tea");
  EXPECT_EQ(find_root_cause({other, failed(0, 20)})->report, "on rank 1: no tea");
}

TEST(RootCause, IsACrashBeforeAnyRecordedFailure) {
  EXPECT_EQ(find_root_cause({failed(0, 1), {.rank = 1, .signal = SIGSEGV}})->rank, 1);
}

TEST(RootCause, IsNeverTheLaunchersOwnKill) {
  EXPECT_EQ(find_root_cause({{.rank = 1, .signal = SIGKILL, .killed = true}, failed(0, 1)})->rank,
            0);
}

TEST(RootCause, IsWhatARankRecordedBeforeItCrashed) {
  const auto cause = find_root_cause({{.signal = SIGABRT, .failed_at_ns = 1, .failure = "no tea"}});
  EXPECT_TRUE(cause->report.ends_with("no tea"));
}

TEST(RootCause, OfATimeoutInAnyActivityNamesTheRanksThatWereNotWaiting) {
  RankEnd waiter = failed(0, 1);
  waiter.activity = Activity::kForward;
  waiter.failure = "Timed out";
  const RankEnd waiting{.rank = 1, .killed = true, .activity = Activity::kWaitingForRanks};
  const RankEnd frozen{.rank = 2, .killed = true, .activity = Activity::kLoadingBatch};
  const auto cause = find_root_cause({waiter, waiting, frozen});
  EXPECT_TRUE(cause->report.ends_with(
      "Timed out\n  rank 2 never answered; it was stuck while loading a batch, at step 0"));
  EXPECT_EQ(describe_for_others({waiter, waiting}), "");
}

}  // namespace
}  // namespace dshost::host
