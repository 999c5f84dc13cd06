// The parts of the loop that need no LibTorch.
#include <gtest/gtest.h>

#include <atomic>
#include <stdexcept>

#include "core/data/prefetcher.hpp"
#include "core/loop/throughput.hpp"
#include "core/run/requests.hpp"

namespace dshost {
namespace {

TEST(Requests, OneRanksRequestWaitsUntilItIsAgreed) {
  Requests requests;
  requests.add(DSH_REQUEST_SAVE, DSH_FROM_THIS_RANK);
  EXPECT_EQ(requests.take_save(false, false), std::nullopt);
  requests.agree(requests.take_proposed());
  EXPECT_EQ(requests.take_save(false, false), DSH_REQUEST_SAVE);
  EXPECT_EQ(requests.take_save(false, false), std::nullopt);
}

TEST(Requests, AFinalSaveIsHeldUntilTheRunFinishes) {
  Requests requests;
  requests.add(DSH_REQUEST_SAVE_FINAL, DSH_FROM_ALL_RANKS);
  EXPECT_EQ(requests.take_save(false, false), std::nullopt);
  EXPECT_EQ(requests.take_save(true, false), DSH_REQUEST_SAVE_FINAL);
}

TEST(Requests, WeightsOnlyYieldsToAWholeSaveAndToSuspending) {
  constexpr uint32_t kBestWeights = DSH_REQUEST_SAVE_BEST | DSH_REQUEST_WEIGHTS_ONLY;
  Requests requests;
  requests.add(DSH_REQUEST_SAVE_FINAL, DSH_FROM_ALL_RANKS);
  requests.add(kBestWeights, DSH_FROM_ALL_RANKS);
  EXPECT_EQ(requests.take_save(false, false), kBestWeights);

  requests.add(kBestWeights, DSH_FROM_ALL_RANKS);
  requests.add(DSH_REQUEST_SAVE, DSH_FROM_ALL_RANKS);
  EXPECT_EQ(requests.take_save(false, false), DSH_REQUEST_SAVE_BEST | DSH_REQUEST_SAVE);

  requests.add(kBestWeights, DSH_FROM_ALL_RANKS);
  EXPECT_EQ(requests.take_save(false, true), DSH_REQUEST_SAVE_BEST | DSH_REQUEST_SUSPEND);
}

TEST(Prefetcher, GivesEveryItemInOrderAndNeverRunsFurtherAheadThanItsDepth) {
  std::atomic<int> made = 0;
  Prefetcher<int> prefetcher(3, [&] { return made < 200 ? std::optional(made++) : std::nullopt; });
  for (int expected = 0; expected < 200; ++expected) {
    EXPECT_LE(made, expected + 3);
    EXPECT_EQ(prefetcher.take(), expected);
  }
  EXPECT_EQ(prefetcher.take(), std::nullopt);
}

TEST(Prefetcher, AFailureComesAfterTheItemsMadeBeforeIt) {
  Prefetcher<int> prefetcher(8, [next = 0]() mutable -> std::optional<int> {
    if (next == 2) throw std::runtime_error("bad sample");
    return next++;
  });
  EXPECT_EQ(prefetcher.take(), 0);
  EXPECT_EQ(prefetcher.take(), 1);
  EXPECT_THROW(prefetcher.take(), std::runtime_error);
}

TEST(Prefetcher, CanBeDroppedInTheMiddleOfAnEndlessSequence) {
  Prefetcher<int> prefetcher(2, [] { return std::optional(7); });
  EXPECT_EQ(prefetcher.take(), 7);
}

TEST(Throughput, TheSteadyRateLeavesOutWarmUpAndTimeOffTheClock) {
  constexpr int64_t kSecond = 1'000'000'000;
  Throughput throughput;
  int64_t now = 0;
  for (int step = 0; step < 10; ++step) throughput.count_step(8, now += 4 * kSecond);
  EXPECT_DOUBLE_EQ(throughput.steady(), 2);
  throughput.restart_clock(now += 100 * kSecond);
  throughput.count_step(8, now + kSecond);
  EXPECT_DOUBLE_EQ(throughput.steady(), 8);
}

}  // namespace
}  // namespace dshost
