#include <algorithm>
#include <map>

#include "tests/unit/sampler/sampling.hpp"

namespace dshost {
namespace {

using Batches = std::vector<Keys>;
using Lengths = std::vector<int32_t>;

// The rule, written as plainly as it can be. The batches are not shuffled.
Batches reference(const SamplerSettings& settings, const Lengths& lengths, int64_t epoch) {
  std::multimap<int64_t, int64_t> sorted;  // equals keep their order
  for (const int64_t key : order_of(settings, std::ssize(lengths), epoch)) {
    const int64_t cell = (lengths[key] + settings.grid - 1) / settings.grid;
    sorted.emplace(settings.rising ? cell : -cell, key);
  }
  const auto has_room = [&](const Keys& batch, int32_t longest) {
    for (const int64_t key : batch) longest = std::max(longest, lengths[key]);
    const int64_t count = std::ssize(batch) + 1;
    return count <= settings.batch_size && count * longest <= *settings.frames;
  };
  Batches batches(1);
  for (const auto& [cell, key] : sorted) {
    if (!has_room(batches.back(), lengths[key])) batches.emplace_back();
    batches.back().push_back(key);
  }
  if (settings.drop_last && has_room(batches.back(), 0)) batches.pop_back();
  return batches;
}

Batches batches_of(Sampler& sampler, int64_t epoch) {
  Batches batches;
  for (StepPlan step; !step.ends_epoch;) {
    step = sampler.plan(epoch, step.next_cursor);
    batches.push_back(step.micro_batches.at(0).keys);
  }
  return batches;
}

struct Case {
  explicit Case(uint64_t seed) : dice(seed), lengths(dice.between(20, 80)) {
    const int32_t longest = dice.flip() ? 20 : 300'000;  // one pass of the radix sort, or two
    for (int32_t& length : lengths) length = dice.between(0, longest);
    settings = {.seed = seed,
                .shuffle = dice.flip(),
                .batch_size = dice.between(1, 9),
                .drop_last = dice.flip(),
                .frames = dice.between(longest, 5 * longest),
                .grid = dice.flip() ? 1 : dice.between(2, longest),
                .rising = dice.flip()};
    if (dice.flip()) settings.subset = dice.between(10, 20);
  }

  [[nodiscard]] SampleSource source() const { return {std::ssize(lengths), lengths}; }

  Dice dice;
  Lengths lengths;
  SamplerSettings settings;
};

TEST(LengthBatches, FollowTheRuleInEveryEpoch) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    const Case given(seed);
    const auto sampler = make_sampler(given.settings, given.source());
    for (const int64_t epoch : {0, 3, 0}) {
      Batches expected = reference(given.settings, given.lengths, epoch);
      Batches actual = batches_of(*sampler, epoch);
      EXPECT_EQ(sampler->steps_left(epoch, 0), std::ssize(expected));
      if (given.settings.shuffle) {
        std::ranges::sort(expected);
        std::ranges::sort(actual);
      }
      ASSERT_EQ(actual, expected) << "seed " << seed;
    }
  }
}

TEST(LengthBatches, AreOneListThoughTheRanksChangeAtEveryStep) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    Case given(seed);
    const Batches expected = batches_of(*make_sampler(given.settings, given.source()), 1);
    Batches seen;
    for (StepPlan step; !step.ends_epoch;) {
      given.settings.world_size = given.dice.between(1, 4);
      given.settings.accumulate = given.dice.between(1, 3);
      const int64_t cursor = step.next_cursor;
      const auto plans = plan_on_all_ranks(given.settings, given.source(), 1, cursor);
      step = plans[0];
      for (size_t slot = 0; slot < step.micro_batches.size(); ++slot) {
        for (const StepPlan& plan : plans) {
          if (!plan.micro_batches.at(slot).filler) seen.push_back(plan.micro_batches[slot].keys);
        }
      }
      const int64_t full = given.settings.world_size * given.settings.accumulate;
      ASSERT_EQ(step.next_cursor, std::min(cursor + full, std::ssize(expected)));
      const auto left = make_sampler(given.settings, given.source())->steps_left(1, cursor);
      EXPECT_EQ(left == 1, step.ends_epoch);
    }
    EXPECT_EQ(seen, expected) << "seed " << seed;
  }
}

// Checkpoints hold positions in this list. If this fails, old runs no longer resume exactly.
TEST(LengthBatches, AreShuffledAlikeInEveryRelease) {
  const Lengths lengths{5, 1, 8, 3, 3, 7, 2, 6, 4, 4};
  const SamplerSettings settings{
      .seed = 5, .shuffle = true, .batch_size = 3, .frames = 12, .grid = 2};
  const Batches batches = batches_of(*make_sampler(settings, {10, lengths}), 1);
  EXPECT_EQ(batches, (Batches{{7, 0}, {4, 1, 6}, {2}, {3, 9, 8}, {5}}));
  EXPECT_NE(batches, reference(settings, lengths, 1));
}

TEST(LengthBatches, RefuseWhatCannotBeBatched) {
  const Lengths lengths{3, 9, 4};
  expect_refused({.frames = 8}, {3, lengths}, "sample 1 has length 9");
  expect_refused({.frames = 9}, {3}, "gives none");
  expect_refused({.batch_size = 4, .drop_last = true, .frames = 36}, {3, lengths},
                 "leaves nothing");
  const Lengths negative{3, -1};
  EXPECT_THROW(make_sampler({.frames = 8}, {2, negative}), std::runtime_error);
}

}  // namespace
}  // namespace dshost
