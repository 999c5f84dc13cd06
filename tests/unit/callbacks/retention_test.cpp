#include "plugins/callback/ckpt/retention.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <random>
#include <set>

namespace dshost::ckpt {
namespace {

using Steps = std::vector<int64_t>;

TEST(Ranking, KeepsTheLowestCostsAndPrefersTheEarlierOfEquals) {
  Ranking ranking;
  EXPECT_TRUE(ranking.offer(1, 0.9, 2));
  EXPECT_TRUE(ranking.offer(2, 0.5, 2));
  EXPECT_TRUE(ranking.offer(3, 0.5, 2));
  EXPECT_FALSE(ranking.offer(4, 0.5, 2));
  EXPECT_EQ(ranking.steps, (Steps{2, 3}));
}

TEST(Ranking, NeverAdmitsANonFiniteCost) {
  Ranking ranking;
  EXPECT_FALSE(ranking.offer(1, NAN, 3));
  EXPECT_FALSE(ranking.offer(2, INFINITY, 3));
  EXPECT_FALSE(ranking.offer(3, -INFINITY, 3));
  EXPECT_EQ(ranking.steps, Steps{});
}

TEST(Ranking, HoldsAStepOnceWithItsLatestCost) {
  Ranking ranking;
  ranking.offer(1, 0.5, 3);
  ranking.offer(2, 0.1, 3);
  ranking.offer(2, 0.7, 3);
  EXPECT_EQ(ranking.steps, (Steps{1, 2}));
  EXPECT_EQ(ranking.costs, (std::vector{0.5, 0.7}));
}

TEST(Judge, KeepsTheNewestTheBestAndThePermanent) {
  const Retention rules{.newest = 2, .best = {{2}, {0.1}}, .permanent = {3}};
  const Verdict verdict = judge(rules, {{1}, {2}, {3}, {4}, {5}, {6}}, 6);
  EXPECT_EQ(verdict.remove, (Steps{1, 4}));
  EXPECT_EQ(verdict.best, 2);
}

TEST(Judge, KeepsARecoverySaveOnlyUntilALaterOneCanResume) {
  const Retention rules{.newest = 2, .recovery = {3, 4}};
  EXPECT_EQ(judge(rules, {{1}, {2}, {3}, {4}}, 4).remove, Steps{3});
  EXPECT_EQ(judge(rules, {{1}, {2}, {4}, {5, false}}, 5).remove, Steps{1});
  EXPECT_EQ(judge(rules, {{1}, {2}, {4}, {5}}, 5).remove, (Steps{1, 4}));
}

TEST(Progressions, HoldEvenlySpacedStepsInConstantSpace) {
  Steps steps{3, 7};
  for (int64_t step = 10; step <= 100'000; step += 10) steps.push_back(step);
  steps.push_back(100'001);
  EXPECT_LE(to_progressions(steps).size(), 9);
  EXPECT_EQ(from_progressions(to_progressions(steps)), steps);
}

TEST(Judge, RemovesNothingWhenAllAreKept) {
  EXPECT_EQ(judge({.newest = Retention::kAll}, {{1}, {2}, {3}}, 3).remove, Steps{});
}

TEST(Judge, KeepsTheNewestThatCanResume) {
  EXPECT_EQ(judge({.newest = 1}, {{1}, {2}, {3, false}, {4, false}}, 4).remove, (Steps{1, 3}));
}

TEST(Judge, NeitherCountsNorRemovesCheckpointsAfterTheCommittedOne) {
  EXPECT_EQ(judge({.newest = 1}, {{1}, {2}, {3}, {4}}, 2).remove, Steps{1});
}

TEST(Judge, NamesOnlyAnExistingCheckpointAsBest) {
  const Retention rules{.best = {{1, 3}, {0.1, 0.2}}};
  EXPECT_EQ(judge(rules, {{2}, {3}}, 3).best, 3);
  EXPECT_EQ(judge(rules, {{2}}, 3).best, std::nullopt);
}

// A run with random scores whose checkpoints are committed after random delays.
class SimulatedRun {
 public:
  explicit SimulatedRun(unsigned seed) : random_(seed) { rules_.newest = below(4); }

  void take_step() {
    ++step_;
    bool save = below(4) == 0;
    if (below(15) == 0) {
      rules_.permanent.push_back(step_);
      save = true;
    }
    if (below(2) == 0) {
      const double cost = below(8) == 0 ? NAN : static_cast<double>(below(20));  // with ties
      if (!std::isnan(cost)) scores_.emplace(cost, step_);
      save |= rules_.best.offer(step_, cost, top_k_);
    }
    if (save) writing_.push_back({{step_, below(3) != 0}, rules_});
    while (!writing_.empty() && below(3) == 0) commit_oldest();
  }

 private:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  void commit_oldest() {
    const auto [checkpoint, rules] = writing_.front();
    writing_.pop_front();
    ever_committed_.push_back(checkpoint);
    disk_.push_back(checkpoint);

    const Verdict verdict = judge(rules, disk_, checkpoint.step);
    std::erase_if(disk_, [&](Stored s) { return std::ranges::count(verdict.remove, s.step) > 0; });

    std::set<int64_t> present;
    for (const Stored& stored : disk_) present.insert(stored.step);
    const Steps best = best_until(checkpoint.step);
    ASSERT_EQ(present, deserving(checkpoint.step));
    ASSERT_EQ(verdict.best, best.empty() ? std::nullopt : std::optional(best.front()));
    ASSERT_EQ(judge(rules, disk_, checkpoint.step).remove, Steps{}) << "pruning twice";
  }

  [[nodiscard]] Steps best_until(int64_t last) const {
    Steps best;
    for (const auto& [cost, step] : scores_) {
      if (step <= last && best.size() < top_k_) best.push_back(step);
    }
    return best;
  }

  // From the whole history, which the code under test never sees.
  [[nodiscard]] std::set<int64_t> deserving(int64_t last) const {
    const Steps best = best_until(last);
    std::set<int64_t> steps(best.begin(), best.end());
    for (const int64_t step : rules_.permanent) {
      if (step <= last) steps.insert(step);
    }
    bool can_resume = false;
    for (auto it = ever_committed_.rbegin(); it != ever_committed_.rend(); ++it) {
      const bool recent = it - ever_committed_.rbegin() < rules_.newest;
      if (recent || (it->resumable && !can_resume)) steps.insert(it->step);
      can_resume |= it->resumable;
    }
    return steps;
  }

  std::mt19937 random_;
  size_t top_k_ = below(4);
  int64_t step_ = 0;
  Retention rules_;
  std::set<std::pair<double, int64_t>> scores_;
  std::deque<std::pair<Stored, Retention>> writing_;
  std::vector<Stored> ever_committed_;
  std::vector<Stored> disk_;
};

TEST(Judge, LeavesExactlyTheDeservingAfterEveryCommitHoweverLateItComes) {
  for (unsigned seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    SimulatedRun run(seed);
    for (int step = 0; step < 80 && !HasFailure(); ++step) run.take_step();
  }
}

}  // namespace
}  // namespace dshost::ckpt
