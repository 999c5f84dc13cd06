// The training step, against gradient descent worked out by hand.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "tests/unit/core/tiny_run.hpp"

namespace dshost {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

using Steps = std::vector<std::vector<int64_t>>;

double descend(const Steps& steps, double clip_norm = HUGE_VAL) {
  double weight = 0;
  for (const auto& keys : steps) {
    double gradient = 0;
    for (const int64_t key : keys) gradient += 2 * (weight - 3) * std::pow(input_of(key), 2);
    gradient /= static_cast<double>(keys.size());
    weight -= 0.1 * gradient * std::min(1.0, clip_norm / (std::abs(gradient) + 1e-6));
  }
  return weight;
}

// Each test runs with steps that are checked at once, and with steps that are checked late.
class Step : public testing::TestWithParam<Wish> {
 protected:
  void SetUp() override {
    run.config.step.late_checks = GetParam();
    run.config.loop.limits.epochs = 1;
  }

  void expect_weight_after(const Steps& steps, double clip_norm = HUGE_VAL) {
    ASSERT_EQ(run.fit(), 0);
    EXPECT_NEAR(run.weight, descend(steps, clip_norm), 1e-6);
    EXPECT_EQ(run.state.step, std::ssize(steps));
    EXPECT_EQ(run.log.find("steps are checked late") != std::string::npos, GetParam() == Wish::kOn);
  }

  TinyRun run;
};

TEST_P(Step, DescendsByTheMeanGradientOfAShortStepToo) {
  expect_weight_after({{0, 1, 2, 3}, {4, 5, 6, 7}, {8, 9}});
}

TEST_P(Step, AccumulatesToTheUpdateOfOneBigBatch) {
  run.config.data = {.batch_size = 2, .accumulate = 3};
  expect_weight_after({{0, 1, 2, 3, 4, 5}, {6, 7, 8, 9}});
}

TEST_P(Step, WeighsMicroBatchesByTheLabelsThatCount) {
  run.config.data = {.batch_size = 2, .accumulate = 3};
  run.weightless = {0, 1, 2, 7};
  expect_weight_after({{3, 4, 5}, {6, 8, 9}});
}

TEST_P(Step, ClipsTheCorrectedGradient) {
  run.config.step.clip_norm = 3;
  expect_weight_after({{0, 1, 2, 3}, {4, 5, 6, 7}, {8, 9}}, 3);
}

TEST_P(Step, IsSkippedIfEveryLabelIsIgnored) {
  run.weightless = {4, 5, 6, 7};
  expect_weight_after({{0, 1, 2, 3}, {8, 9}});
  EXPECT_EQ(run.state.skipped_steps, 1);
  EXPECT_EQ(run.state.samples, 10);
}

TEST_P(Step, FailsTheRunWithItsOwnNumberIfItIsNotFinite) {
  run.poisoned = {5};
  EXPECT_THAT([&] { run.fit(); },
              ThrowsMessage<std::runtime_error>(HasSubstr("the loss is not finite in step 2")));
  EXPECT_THAT(run.checkpoints(), ElementsAre());
}

TEST_P(Step, LeavesNoTraceInWeightsOrMetricsIfItIsSkipped) {
  run.poisoned = {5};
  run.config.step.skips_non_finite = true;
  run.config.loop.log_every = 1;
  expect_weight_after({{0, 1, 2, 3}, {8, 9}});
  EXPECT_THAT(run.series("train/loss"),
              testing::AllOf(testing::SizeIs(2), testing::Each(testing::Lt(100))));
}

TEST_P(Step, GivesUpAfterAThousandSkipsInARow) {
  run.samples = 1;
  run.weightless = {0};
  run.validation_samples = 0;
  run.config.loop.limits = {.steps = 1};
  EXPECT_THAT([&] { run.fit(); },
              ThrowsMessage<std::runtime_error>(HasSubstr("1000 steps in a row")));
}

TEST_P(Step, DoublesTheLossScaleAfterEachWindow) {
  run.config.step.loss_scale_window = 2;
  run.config.model.optimizers.front().rate = 0;
  run.config.loop = {.limits = {.steps = 5}, .log_every = 1};
  run.config.step.first_loss_scale = 4;
  ASSERT_EQ(run.fit(), 0);
  EXPECT_THAT(run.series("loss_scale"), ElementsAre(4, 4, 8, 8, 16));
}

TEST_P(Step, ARowIsTheWeightedMeanOfItsSteps) {
  run.config.model.optimizers.front().rate = 0;
  run.weightless = {0, 1, 2};
  ASSERT_EQ(run.fit(), 0);
  double sum = 0;
  for (int64_t key = 3; key < 10; ++key) sum += std::pow(3 * input_of(key), 2);
  EXPECT_THAT(run.series("train/loss"), ElementsAre(testing::DoubleNear(sum / 7, 1e-6)));
}

INSTANTIATE_TEST_SUITE_P(Checked, Step, testing::Values(Wish::kOff, Wish::kOn),
                         [](const auto& each) { return each.param == Wish::kOn ? "Late" : "Now"; });

}  // namespace
}  // namespace dshost
