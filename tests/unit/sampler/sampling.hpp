// What the samplers' tests share: seeded choices, and a step as all ranks see it.
#pragma once

#include <dshost/data.h>
#include <gmock/gmock.h>

#include <dshost/sdk/host.hpp>
#include <numeric>
#include <vector>

#include "core/sampler/sampler.hpp"

namespace dshost {

using Keys = std::vector<int64_t>;

class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(seed) {}
  int32_t between(int32_t low, int32_t high) {
    return low + static_cast<int32_t>(dsh_mix(seed_, rolls_++) % (high - low + 1));
  }
  bool flip() { return between(0, 1) == 1; }

 private:
  uint64_t seed_;
  uint64_t rolls_ = 0;
};

inline Keys first_keys(int64_t count) {
  Keys keys(count);
  std::iota(keys.begin(), keys.end(), 0);
  return keys;
}

inline void append(Keys& keys, const Keys& more) {
  keys.insert(keys.end(), more.begin(), more.end());
}

// The whole order of an epoch, taken as one batch on one rank.
inline Keys order_of(const SamplerSettings& settings, int64_t samples, int64_t epoch) {
  const SamplerSettings whole{.seed = settings.seed,
                              .shuffle = settings.shuffle,
                              .batch_size = samples,
                              .subset = settings.subset};
  return make_sampler(whole, {samples})->plan(epoch, 0).micro_batches.at(0).keys;
}

// Plans a step on every rank with a fresh sampler, and checks that the ranks agree.
inline std::vector<StepPlan> plan_on_all_ranks(SamplerSettings settings, const SampleSource& source,
                                               int64_t epoch, int64_t cursor) {
  std::vector<StepPlan> plans;
  int64_t samples = 0;
  for (settings.rank = 0; settings.rank < settings.world_size; ++settings.rank) {
    const StepPlan& plan = plans.emplace_back(make_sampler(settings, source)->plan(epoch, cursor));
    EXPECT_EQ(plan.samples, plans[0].samples);
    EXPECT_EQ(plan.next_cursor, plans[0].next_cursor);
    EXPECT_EQ(plan.ends_epoch, plans[0].ends_epoch);
    EXPECT_EQ(plan.micro_batches.size(), plans[0].micro_batches.size());
    for (size_t slot = 0; slot < plan.micro_batches.size(); ++slot) {
      const MicroBatch& batch = plan.micro_batches[slot];
      EXPECT_FALSE(batch.keys.empty());
      EXPECT_LE(std::ssize(batch.keys), settings.batch_size);
      if (batch.filler) {
        EXPECT_NE(settings.rank, 0);
        EXPECT_EQ(batch.keys, plans[0].micro_batches.at(slot).keys);
      } else {
        samples += std::ssize(batch.keys);
      }
    }
  }
  EXPECT_EQ(samples, plans[0].samples);
  return plans;
}

inline void expect_refused(const SamplerSettings& settings, const SampleSource& source,
                           const char* message) {
  EXPECT_THAT([&] { make_sampler(settings, source)->plan(0, 0); },
              testing::ThrowsMessage<UsageError>(testing::HasSubstr(message)));
}

}  // namespace dshost
