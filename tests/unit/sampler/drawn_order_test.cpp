#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "core/sampler/shares.hpp"
#include "tests/unit/sampler/sampling.hpp"

namespace dshost {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// The keys of some epochs on one rank, end to end.
Keys draws_of(SamplerSettings settings, const SampleSource& data, int64_t epochs) {
  settings.batch_size = 1'000'000;
  const auto sampler = make_sampler(settings, data);
  Keys keys;
  for (int64_t epoch = 0; epoch < epochs; ++epoch) {
    append(keys, sampler->plan(epoch, 0).micro_batches.at(0).keys);
  }
  return keys;
}

Keys count_each(const Keys& keys, int64_t samples) {
  Keys counts(samples);
  for (const int64_t key : keys) ++counts.at(key);
  return counts;
}

double count_in(std::span<const int64_t> keys, const KeySet& set) {
  return static_cast<double>(
      std::ranges::count_if(keys, [&](int64_t key) { return set.contains(key); }));
}

// Data with all that the core can draw by, and options that use a part of it.
struct Scenario {
  explicit Scenario(Dice& dice) {
    const int32_t samples = dice.between(40, 1500);
    std::vector<Keys> members(3);
    for (int64_t key = 0; key < samples; ++key) {
      weights.push_back(key < 3 ? 1 : dice.between(0, 9) * 0.37);
      classes.push_back(dice.between(0, 5) * dice.between(-1, 1));
      lengths.push_back(dice.between(1, 20));
      members[key < 3 ? key : dice.between(0, 2)].push_back(key);
    }
    sources = {{"a", KeySet(members[0])}, {"b", KeySet(members[1])}, {"c", KeySet(members[2])}};
    data = {.samples = samples, .lengths = lengths, .classes = classes, .sources = sources};
    if (dice.flip()) data.weights = weights;
    settings = {.seed = static_cast<uint64_t>(dice.between(0, 1000)), .shuffle = dice.flip()};
    settings.draws.epoch_samples = dice.between(1, 2500);
    if (dice.flip()) settings.draws.mix = "a=5,b=1,c=0.25";
    if (dice.flip()) settings.draws.balance_classes = 0.5;
  }

  std::vector<double> weights;
  std::vector<int32_t> classes;
  std::vector<int32_t> lengths;
  std::vector<NamedKeys> sources;
  SampleSource data;
  SamplerSettings settings;
};

TEST(Shares, EveryTakerStaysNearItsDueAndCountsItsOwnTurns) {
  Dice dice(1);
  for (uint64_t key = 0; key < 50; ++key) {
    std::vector<double> weights(dice.between(1, 100));
    for (double& weight : weights) weight = std::exp(dice.between(-40, 40) / 10.0);
    const double total = std::reduce(weights.begin(), weights.end());
    const Shares shares(weights, key);
    const double levels = std::ceil(std::log2(weights.size()));  // each rounds by less than 1
    std::vector<uint64_t> counts(weights.size());
    for (uint64_t turn = 0; turn < 5000; ++turn) {
      const auto [taker, earlier] = shares(turn);
      ASSERT_EQ(earlier, counts.at(taker)++);
      ASSERT_NEAR(counts[taker], weights[taker] / total * static_cast<double>(turn + 1),
                  levels + 1e-9);
    }
  }
}

TEST(Shares, ARareTakerIsChosenWithItsProbability) {
  int chosen = 0;
  for (uint64_t key = 0; key < 20'000; ++key) {
    chosen += Shares(std::vector{7.0, 1.0, 12.0}, key)(0).taker == 1 ? 1 : 0;
  }
  EXPECT_NEAR(chosen, 1000, 120);
}

TEST(DrawnOrder, IsTheSameInEveryRelease) {
  const std::vector<NamedKeys> sources{{"a", {0, 6}}, {"b", {6, 4}}};
  const std::vector<double> weights{1, 2, 3, 0.5, 0, 1, 1, 1, 4, 1};
  const std::vector<int32_t> classes{0, 0, 0, 0, 1, 1, 0, 1, 1, 1};
  EXPECT_THAT(
      draws_of({.seed = 7, .shuffle = true, .draws = {"a=2,b=1", {}, 0.5}},
               {.samples = 10, .weights = weights, .classes = classes, .sources = sources}, 2),
      ElementsAre(2, 5, 9, 8, 1, 5, 2, 2, 6, 2, 8, 2, 5, 6, 5, 8, 0, 1));
}

TEST(DrawnOrder, SamplesComeAsOftenAsTheirWeightsSayAndNeverWithTheWeightZero) {
  Dice dice(2);
  for (uint64_t seed = 0; seed < 20; ++seed) {
    std::vector<double> weights(dice.between(20, 300));
    for (double& weight : weights) weight = dice.between(0, 12) * (seed % 2 == 0 ? 1e-300 : 1e307);
    const Keys keys = draws_of({.seed = seed, .shuffle = true},
                               {.samples = std::ssize(weights), .weights = weights}, 30);
    EXPECT_EQ(std::ssize(keys), 30 * (std::ssize(weights) - std::ranges::count(weights, 0)));
    const double largest = std::ranges::max(weights);
    double total = 0;
    for (const double weight : weights) total += weight / largest;
    const Keys counts = count_each(keys, std::ssize(weights));
    for (size_t key = 0; key < weights.size(); ++key) {
      EXPECT_NEAR(counts[key], weights[key] / largest / total * static_cast<double>(keys.size()),
                  weights[key] == 0 ? 0 : 3);
    }
  }
}

TEST(DrawnOrder, BalanceMovesClassesFromTheirOwnSharesToEqualOnes) {
  std::vector<int32_t> classes(1000, 7);
  std::fill_n(classes.begin(), 100, -1);
  for (const auto& [balance, due] : {std::pair(0.0, 100), {0.5, 250}, {1.0, 500}}) {
    const Keys keys = draws_of({.shuffle = true, .draws = {.balance_classes = balance}},
                               {.samples = 1000, .classes = classes}, 1);
    EXPECT_NEAR(count_in(keys, {0, 100}), due, 1);
  }
}

TEST(DrawnOrder, ClassesAreBalancedWithinEachSourceOfAMixture) {
  const std::vector<NamedKeys> sources{{"one class", {0, 50}}, {"two", {50, 50}}};
  std::vector<int32_t> classes(100);
  classes[99] = 1;
  const Keys keys = draws_of({.shuffle = true, .draws = {" one class = 1, two=3", {}, 1.0, 800}},
                             {.samples = 100, .classes = classes, .sources = sources}, 1);
  EXPECT_EQ(count_in(keys, {0, 50}), 200);
  EXPECT_EQ(count_in(keys, {99, 1}), 300);
}

TEST(DrawnOrder, AMixtureKeepsItsSharesInEachEpochAndEndsASourceBeforeItRepeatsIt) {
  Dice dice(3);
  for (uint64_t seed = 0; seed < 30; ++seed) {
    std::vector<NamedKeys> sources;
    std::vector<double> shares;
    std::string mix;
    int64_t samples = 0;
    for (int32_t i = dice.between(1, 6); i > 0; --i) {
      sources.emplace_back("s" + std::to_string(i), KeySet(samples, dice.between(1, 700)));
      samples += sources.back().keys.size();
      shares.push_back(dice.between(i == 1 ? 1 : 0, 9));
      mix += sources.back().name + "=" + std::to_string(shares.back()) + ",";
    }
    const int64_t size = dice.between(1, 3000);
    const Keys keys = draws_of({.seed = seed, .shuffle = true, .draws = {mix, {}, {}, size}},
                               {.samples = samples, .sources = sources}, 4);
    for (size_t i = 0; i < sources.size(); ++i) {
      const KeySet& members = sources[i].keys;
      const double due =
          shares[i] / std::reduce(shares.begin(), shares.end()) * static_cast<double>(size);
      for (int64_t epoch = 0; epoch < 4; ++epoch) {
        EXPECT_NEAR(count_in(std::span(keys).subspan(epoch * size, size), members), due,
                    shares[i] == 0 ? 0 : 3);
      }
      std::set<int64_t> in_this_pass;
      for (const int64_t key : keys) {
        if (std::ssize(in_this_pass) == members.size()) in_this_pass.clear();
        ASSERT_TRUE(!members.contains(key) || in_this_pass.insert(key).second);
      }
    }
  }
}

TEST(DrawnOrder, BalancedSourcesShareByAPowerOfTheirSizes) {
  const std::vector<NamedKeys> sources{{"a", {0, 100}}, {"empty", {100, 0}}, {"b", {100, 1600}}};
  const Keys keys = draws_of({.shuffle = true, .draws = {.balance_sources = 0.5}},
                             {.samples = 1700, .sources = sources}, 1);
  EXPECT_EQ(count_in(keys, sources[0].keys), 340);
}

TEST(DrawnOrder, ShortEpochsGoOnThroughTheDataAndShuffleEachPassAnew) {
  const Keys keys = draws_of({.shuffle = true, .draws = {.epoch_samples = 40}}, {100}, 5);
  const Keys first(keys.begin(), keys.begin() + 100);
  const Keys second(keys.begin() + 100, keys.end());
  EXPECT_EQ(count_each(first, 100), Keys(100, 1));
  EXPECT_EQ(count_each(second, 100), Keys(100, 1));
  EXPECT_NE(first, second);
  EXPECT_THAT(draws_of({.draws = {.epoch_samples = 2}}, {3}, 3), ElementsAre(0, 1, 2, 0, 1, 2));
}

TEST(DrawnOrder, EqualClassesDoNotAlwaysMeetTheSameNeighbours) {
  std::vector<int32_t> classes(6400);
  for (size_t key = 0; key < classes.size(); ++key) classes[key] = static_cast<int32_t>(key % 16);
  const Keys keys = draws_of({.shuffle = true, .draws = {.balance_classes = 1.0}},
                             {.samples = 6400, .classes = classes}, 1);
  std::set<std::pair<int32_t, int32_t>> pairs;
  for (size_t i = 1; i < keys.size(); ++i) pairs.emplace(classes[keys[i - 1]], classes[keys[i]]);
  EXPECT_EQ(pairs.size(), 16 * 16);
}

TEST(DrawnOrder, DrawsOnlyFromTheSubset) {
  const std::vector<NamedKeys> sources{{"a", {0, 50}}, {"b", {50, 50}}};
  SamplerSettings settings{.seed = 5, .shuffle = true, .subset = 20};
  const Keys subset = order_of(settings, 100, 0);
  settings.draws = {.mix = "a=1,b=3", .epoch_samples = 400};
  const Keys keys = draws_of(settings, {.samples = 100, .sources = sources}, 1);
  EXPECT_EQ(std::set(keys.begin(), keys.end()), std::set(subset.begin(), subset.end()));
  EXPECT_EQ(count_in(keys, sources[0].keys), 100);
}

TEST(DrawnOrder, SourcesAndClassesAloneLeaveTheOrderAsItWas) {
  Dice dice(4);
  Scenario plain(dice);
  plain.data.weights = {};
  const SamplerSettings settings{.seed = 3, .shuffle = true};
  EXPECT_EQ(draws_of(settings, plain.data, 1), order_of(settings, plain.data.samples, 0));
}

TEST(DrawnOrder, BillionsOfSamplesAndLateEpochsNeedNoMemory) {
  constexpr int64_t kHuge = 40'000'000'000;
  const std::vector<NamedKeys> sources{{"web", {0, kHuge}}, {"books", {kHuge, 1000}}};
  const Keys keys = make_sampler({.shuffle = true, .batch_size = 1024, .draws = {"web=3,books=1"}},
                                 {.samples = kHuge + 1000, .sources = sources})
                        ->plan(100'000, 1024 * 9'000'000LL)
                        .micro_batches.at(0)
                        .keys;
  EXPECT_EQ(count_in(keys, sources[0].keys), 768);
  EXPECT_EQ(count_in(keys, sources[1].keys), 256);
}

// Every step is planned by fresh samplers, on ranks that are chosen anew.
TEST(DrawnOrder, ResumesOnAnyRanksAtEveryStepGiveTheDrawsOfOneUnbrokenRank) {
  Dice dice(5);
  for (int round = 0; round < 30; ++round) {
    const Scenario scenario(dice);
    SamplerSettings settings = scenario.settings;
    settings.batch_size = 64;
    if (dice.flip()) settings.frames = 600;
    const int64_t epoch = dice.between(0, 3);

    using Numbered = std::map<int64_t, int64_t>;
    const auto add = [](const StepPlan& plan, Numbered& draws) {
      for (const MicroBatch& batch : plan.micro_batches) {
        for (int64_t i = 0; !batch.filler && i < std::ssize(batch.keys); ++i) {
          EXPECT_TRUE(draws.emplace(batch.first_draw + i, batch.keys[i]).second);
        }
      }
    };
    Numbered unbroken;
    const auto sampler = make_sampler(settings, scenario.data);
    for (int64_t each = 0; each <= epoch; ++each) {
      unbroken.clear();
      for (StepPlan step; !step.ends_epoch; add(step, unbroken)) {
        step = sampler->plan(each, step.next_cursor);
      }
    }
    Numbered resumed;
    for (StepPlan step; !step.ends_epoch;) {
      settings.world_size = dice.between(1, 4);
      const auto plans = plan_on_all_ranks(settings, scenario.data, epoch, step.next_cursor);
      for (const StepPlan& plan : plans) add(plan, resumed);
      step = plans.front();
    }
    EXPECT_EQ(std::ssize(unbroken), settings.draws.epoch_samples);
    EXPECT_EQ(resumed, unbroken);
  }
}

TEST(DrawnOrder, BatchesByLengthHoldEachEpochsOwnDraws) {
  Dice dice(6);
  for (int round = 0; round < 10; ++round) {
    const Scenario scenario(dice);
    SamplerSettings by_length = scenario.settings;
    by_length.batch_size = 16;
    by_length.frames = 100;
    const auto sampler = make_sampler(by_length, scenario.data);
    Keys keys;
    for (int64_t epoch = 0; epoch < 2; ++epoch) {
      for (StepPlan step; !step.ends_epoch; append(keys, step.micro_batches.at(0).keys)) {
        step = sampler->plan(epoch, step.next_cursor);
      }
    }
    EXPECT_EQ(count_each(keys, scenario.data.samples),
              count_each(draws_of(scenario.settings, scenario.data, 2), scenario.data.samples));
  }
}

TEST(DrawnOrder, SaysWhatAnEpochHolds) {
  const std::vector<NamedKeys> sources{{"web", {0, 900}}, {"books", {900, 100}}};
  std::string report;
  make_sampler({.draws = {"web=3,books=1"}}, {.samples = 1000, .sources = sources},
               [&](const std::string& text) { report = text; });
  EXPECT_THAT(report, HasSubstr("books: 250 from 100 (2.5 passes)"));
}

TEST(DrawnOrder, RefusesWeightsThatAreNegativeNotFiniteOrAllZero) {
  const std::map<std::string, std::vector<double>> cases{
      {"sample 1 has the weight -2", {1, -2}},
      {"sample 0 has the weight nan", {std::nan(""), 1}},
      {"sample 1 has the weight inf", {1, HUGE_VAL}},
      {"every training sample has the weight 0", {0, 0}}};
  for (const auto& each : cases) {
    EXPECT_THAT([&] { make_sampler({}, {.samples = 2, .weights = each.second}); },
                testing::ThrowsMessage<std::runtime_error>(HasSubstr(each.first)));
  }
}

TEST(DrawnOrder, RefusesOptionsThatDoNotFitTheData) {
  const std::vector<NamedKeys> sources{{"a", {0, 2}}, {"b", {2, 0}}};
  const SampleSource data{.samples = 2, .sources = sources};
  expect_refused({.draws = {"a=1,c=1"}}, data, "no such source; it has 'a', 'b'");
  expect_refused({.draws = {"a=1"}}, data, "no weight to the source 'b'");
  expect_refused({.draws = {"a=1,b=0,a=2"}}, data, "names 'a' twice");
  expect_refused({.draws = {"a=0,b=0"}}, data, "every source the weight 0");
  expect_refused({.draws = {"a=1,b=1"}}, data, "'b', which has no samples");
  for (const char* mix : {"a=-1,b=0", "a=nan,b=0", "a=inf,b=0"}) {
    expect_refused({.draws = {mix}}, data, "must be finite and 0 or more");
  }
  for (const char* mix : {"a,b", "a=,b=0", "a=1x,b=0", "a:1"}) {
    expect_refused({.draws = {mix}}, data, "takes NAME=WEIGHT");
  }
  expect_refused({.draws = {"a=1,b=0", 1.0}}, data, "drop one of the two");
  expect_refused({.draws = {"a=1"}}, {2}, "needs training data with named sources");
  expect_refused({.draws = {.balance_classes = 1.0}}, {2}, "needs each sample's class");
  expect_refused({.draws = {.epoch_samples = 5}}, {DSH_STREAM}, "--data.epoch-samples needs");
}

}  // namespace
}  // namespace dshost
