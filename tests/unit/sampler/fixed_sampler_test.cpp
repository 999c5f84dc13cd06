#include <algorithm>
#include <cmath>
#include <map>

#include "core/sampler/permutation.hpp"
#include "tests/unit/sampler/sampling.hpp"

namespace dshost {
namespace {

using testing::ElementsAre;

Keys sorted(Keys keys) {
  std::ranges::sort(keys);
  return keys;
}

Keys sizes_of(const StepPlan& plan) {
  Keys sizes;
  for (const MicroBatch& batch : plan.micro_batches) {
    sizes.push_back(batch.filler ? 0 : std::ssize(batch.keys));
  }
  return sizes;
}

Keys keys_of(const std::vector<StepPlan>& plans) {
  Keys keys;
  for (const StepPlan& plan : plans) {
    for (const MicroBatch& batch : plan.micro_batches) {
      if (!batch.filler) append(keys, batch.keys);
    }
  }
  return keys;
}

// Pearson's statistic for `cells` equally likely outcomes, in standard deviations from its mean.
double deviation(const std::map<Keys, int>& counts, double cells, double draws) {
  double squares = 0;
  for (const auto& [outcome, count] : counts) squares += static_cast<double>(count) * count;
  return (squares * cells / draws - draws - (cells - 1)) / std::sqrt(2 * (cells - 1));
}

// Keys are the multiples of 10, and the cursor moves by 3 a sample.
SampleSource stream_of(int64_t samples) {
  return {.samples = DSH_STREAM, .scan = [samples](int64_t& cursor, std::span<int64_t> keys) {
            size_t count = 0;
            for (; count < keys.size() && cursor < 3 * samples; cursor += 3) {
              keys[count++] = cursor / 3 * 10;
            }
            return count;
          }};
}

void choose_layout(SamplerSettings& settings, Dice& dice) {
  settings.world_size = dice.between(1, 5);
  settings.batch_size = dice.between(1, 6);
  const bool global = dice.flip();
  settings.accumulate = global ? 1 : dice.between(1, 3);
  settings.global_batch_size = global ? std::optional<int64_t>(dice.between(1, 30)) : std::nullopt;
}

TEST(Order, IsAPermutationOfAnySize) {
  for (const int64_t size : {1, 2, 3, 15, 16, 17, 31, 33, 255, 256, 257, 1000, 4097}) {
    EXPECT_EQ(sorted(order_of({.seed = 3, .shuffle = true}, size, 1)), first_keys(size));
  }
}

// Checkpoints hold positions in these orders. If this fails, old runs no longer resume exactly.
TEST(Order, IsTheSameInEveryRelease) {
  EXPECT_THAT(order_of({.seed = 0, .shuffle = true}, 10, 0),
              ElementsAre(0, 5, 7, 6, 2, 9, 8, 1, 4, 3));
  EXPECT_THAT(order_of({.seed = 7, .shuffle = true, .subset = 5}, 60'000, 2),
              ElementsAre(42918, 57821, 40954, 58805, 10959));
  const auto huge = make_sampler({.seed = 1, .shuffle = true, .batch_size = 3}, {50'000'000'000});
  EXPECT_THAT(huge->plan(4, 49'999'999'000).micro_batches.at(0).keys,
              ElementsAre(29172894415, 19274701499, 17534082396));
}

TEST(Order, MakesEveryOrderOfAFewSamplesEquallyLikely) {
  constexpr int kDraws = 20'000;
  double orders = 1;
  for (int size = 2; size <= 6; ++size) {
    orders *= size;
    std::map<Keys, int> counts;
    for (int epoch = 0; epoch < kDraws; ++epoch) ++counts[order_of({.shuffle = true}, size, epoch)];
    EXPECT_EQ(counts.size(), orders);
    EXPECT_LT(deviation(counts, orders, kDraws), 4.5) << size << " samples";
  }
}

TEST(Order, PlacesNeighboursIndependently) {
  constexpr int kDraws = 100'000;
  for (const int size : {16, 17, 32, 100}) {
    std::map<Keys, int> counts;
    for (int draw = 0; draw < kDraws; ++draw) {
      const Permutation permutation(size, dsh_mix(1, draw));
      ++counts[{permutation(0), permutation(1)}];
    }
    EXPECT_LT(deviation(counts, size * (size - 1), kDraws), 4.5) << size << " samples";
  }
}

TEST(Order, ChangesWithSeedAndEpochOnlyIfShuffled) {
  const Keys order = order_of({.seed = 1, .shuffle = true}, 50, 0);
  EXPECT_NE(order, order_of({.seed = 1, .shuffle = true}, 50, 1));
  EXPECT_NE(order, order_of({.seed = 2, .shuffle = true}, 50, 0));
  EXPECT_NE(order_of({.seed = 0, .shuffle = true}, 50, 1), order);
  EXPECT_EQ(order_of({.seed = 1}, 50, 3), first_keys(50));
}

TEST(Order, KeepsOneSubsetThroughAllEpochs) {
  const SamplerSettings settings{.seed = 1, .shuffle = true, .subset = 20};
  const Keys members = sorted(order_of(settings, 100, 0));
  EXPECT_EQ(members.size(), 20);
  EXPECT_EQ(std::ranges::adjacent_find(members), members.end());
  EXPECT_NE(order_of(settings, 100, 1), order_of(settings, 100, 0));
  EXPECT_EQ(sorted(order_of(settings, 100, 1)), members);
  EXPECT_EQ(sorted(order_of({.seed = 1, .subset = 20}, 100, 5)), members);
  EXPECT_NE(sorted(order_of({.seed = 2, .subset = 20}, 100, 0)), members);
}

TEST(FixedBatches, FollowTheOrderThoughTheRanksChangeAtEveryStep) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const int32_t samples = dice.between(1, 120);
    SamplerSettings settings{.seed = seed, .shuffle = dice.flip()};
    if (dice.flip()) settings.subset = dice.between(1, samples);

    Keys seen;
    StepPlan step;
    do {
      choose_layout(settings, dice);
      const auto plans = plan_on_all_ranks(settings, {samples}, 2, step.next_cursor);
      append(seen, keys_of(plans));
      step = plans[0];
      ASSERT_GT(step.samples, 0) << "seed " << seed;
    } while (!step.ends_epoch);
    EXPECT_EQ(seen, order_of(settings, samples, 2)) << "seed " << seed;
  }
}

TEST(FixedBatches, AreSplitEvenlyWithTheExtraSamplesFirst) {
  const auto plans =
      plan_on_all_ranks({.world_size = 3, .batch_size = 4, .global_batch_size = 25}, {27}, 0, 0);
  EXPECT_THAT(sizes_of(plans[0]), ElementsAre(3, 3, 3));
  EXPECT_THAT(sizes_of(plans[1]), ElementsAre(4, 4, 0));
  EXPECT_THAT(sizes_of(plans[2]), ElementsAre(4, 4, 0));

  const auto last = plan_on_all_ranks({.world_size = 3, .batch_size = 4}, {26}, 0, 24);
  EXPECT_THAT(sizes_of(last[1]), ElementsAre(1));
  EXPECT_THAT(sizes_of(last[2]), ElementsAre(0));

  const auto uneven = plan_on_all_ranks({.batch_size = 4, .accumulate = 3}, {10}, 0, 0);
  EXPECT_THAT(sizes_of(uneven[0]), ElementsAre(4, 3, 3));
}

TEST(FixedBatches, CountTheirStepsAndDropOnlyAShortLastOne) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    SamplerSettings settings{.drop_last = dice.flip()};
    choose_layout(settings, dice);
    const int64_t full = settings.global_batch_size.value_or(
        settings.batch_size * settings.accumulate * settings.world_size);
    const int64_t samples = full + dice.between(0, 60);
    const auto sampler = make_sampler(settings, {samples});

    int64_t cursor = 0;
    for (int64_t left = *sampler->steps_left(0, 0); left > 0; --left) {
      const StepPlan step = sampler->plan(0, cursor);
      EXPECT_EQ(step.samples, std::min(full, samples - cursor));
      EXPECT_EQ(step.ends_epoch, left == 1);
      cursor = step.next_cursor;
      EXPECT_EQ(sampler->steps_left(0, cursor), left - 1);
    }
    EXPECT_EQ(cursor, settings.drop_last ? samples / full * full : samples) << "seed " << seed;
    EXPECT_TRUE(sampler->plan(0, cursor).micro_batches.empty());
  }
}

TEST(FixedBatches, RefuseSettingsThatContradict) {
  expect_refused({.accumulate = 2, .global_batch_size = 8}, {100}, "drop --accumulate");
  expect_refused({.global_batch_size = 8, .frames = 10}, {100}, "with --data.frames");
  expect_refused({.batch_size = 8, .drop_last = true}, {7}, "leaves nothing");
  expect_refused({.batch_size = 8, .subset = 7, .drop_last = true}, {100}, "leaves nothing");
  expect_refused({.subset = 101}, {100}, "the data has 100");
}

TEST(Streams, GiveEachKeyOnceInOrderAndKnowTheirLastStep) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const int32_t samples = dice.between(1, 60);
    SamplerSettings settings{.shuffle = true};
    Keys seen;
    StepPlan step;
    do {
      choose_layout(settings, dice);
      const auto plans = plan_on_all_ranks(settings, stream_of(samples), 0, step.next_cursor);
      append(seen, keys_of(plans));
      step = plans[0];
      ASSERT_GT(step.samples, 0) << "seed " << seed;
    } while (!step.ends_epoch);

    Keys expected = first_keys(samples);
    for (int64_t& key : expected) key *= 10;
    EXPECT_EQ(seen, expected) << "seed " << seed;
  }
}

TEST(Streams, EndAtTheLastFullStepWithDropLast) {
  const auto sampler = make_sampler({.batch_size = 4, .drop_last = true}, stream_of(11));
  const StepPlan first = sampler->plan(0, 0);
  const StepPlan second = sampler->plan(0, first.next_cursor);
  EXPECT_FALSE(first.ends_epoch);
  EXPECT_TRUE(second.ends_epoch);
  EXPECT_THAT(keys_of({second}), ElementsAre(40, 50, 60, 70));
  EXPECT_TRUE(sampler->plan(0, second.next_cursor).micro_batches.empty());
  EXPECT_EQ(sampler->steps_left(0, 0), std::nullopt);
}

TEST(Streams, AreScannedOnceDespiteTheLookAhead) {
  size_t scanned = 0;
  const auto counted = [&, scan = stream_of(20).scan](int64_t& cursor, std::span<int64_t> keys) {
    const size_t count = scan(cursor, keys);
    scanned += count;
    return count;
  };
  const auto sampler = make_sampler({.batch_size = 4}, {.samples = DSH_STREAM, .scan = counted});
  for (StepPlan step; !step.ends_epoch;) step = sampler->plan(0, step.next_cursor);
  EXPECT_EQ(scanned, 20);
  EXPECT_THAT(keys_of({sampler->plan(1, 0)}), ElementsAre(0, 10, 20, 30));
}

TEST(Streams, RefuseWhatNeedsTheirLength) {
  expect_refused({.subset = 3}, stream_of(9), "--data.subset needs");
  expect_refused({.frames = 3}, stream_of(9), "--data.frames needs");
  expect_refused({.batch_size = 10, .drop_last = true}, stream_of(9), "leaves nothing");
}

TEST(Streams, ThatNeverMoveAreReported) {
  const auto stuck = [](int64_t& /*cursor*/, std::span<int64_t> keys) { return keys.size(); };
  EXPECT_THROW(make_sampler({}, {.samples = DSH_STREAM, .scan = stuck})->plan(0, 0),
               std::runtime_error);
}

}  // namespace
}  // namespace dshost
