// The order of steps, rows, validations, epochs and saves, and that a stop changes none of it.
#include <gmock/gmock.h>

#include "core/job/job.hpp"
#include "tests/unit/core/tiny_run.hpp"

namespace dshost {
namespace {

using testing::ElementsAre;

std::vector<std::string> only(std::vector<std::string> history, const std::string& word) {
  std::erase_if(history,
                [&](const std::string& each) { return each.find(word) == std::string::npos; });
  return history;
}

std::vector<std::string> without_saves(std::vector<std::string> history) {
  std::erase_if(history, [](const std::string& each) { return each.starts_with("save"); });
  return history;
}

TEST(FitLoop, ValidatesAtEachEpochsEndAndClosesWithARow) {
  TinyRun run;
  run.config.loop.log_every = 4;
  EXPECT_EQ(run.fit(), kExitFinished);
  EXPECT_THAT(run.history,
              ElementsAre("step 1", "step 2", "step 3", "val 3", "epoch 1", "step 4", "row 4",
                          "step 5", "step 6", "closing row 6", "val 6", "epoch 2"));
}

TEST(FitLoop, ValidatesByStepsInPlaceOfEpochsAndAtTheEnd) {
  TinyRun run;
  run.config.loop.validate_every = 4;
  run.fit();
  EXPECT_THAT(only(run.history, "val"), ElementsAre("val 4", "closing val 6"));
}

TEST(FitLoop, ALimitOnAnEpochMayBeACountOrAShare) {
  for (const double limit : {2.0, 0.7}) {
    TinyRun run;
    run.config.loop.batch_limits[DSH_SPLIT_TRAIN] = {"limit-train-batches", limit};
    run.fit();
    EXPECT_THAT(only(run.history, "val"), ElementsAre("val 2", "val 4"));
  }
}

TEST(FitLoop, APluginCanEndAnEpochAskForAValidationAndFinishTheRun) {
  TinyRun run;
  run.request_at(DSH_EVENT_STEP_END, 1, DSH_REQUEST_END_EPOCH);
  run.request_at(DSH_EVENT_STEP_END, 2, DSH_REQUEST_VALIDATE);
  run.request_at(DSH_EVENT_METRICS, 2, DSH_REQUEST_FINISH);
  EXPECT_EQ(run.fit(), kExitFinished);
  EXPECT_THAT(run.history,
              ElementsAre("step 1", "val 1", "epoch 1", "step 2", "val 2", "closing row 2"));
  EXPECT_TRUE(run.state.stopped_early);
}

TEST(FitLoop, AllRanksRequestActsAtOnceAndOneRanksAfterTheNextStep) {
  TinyRun run;
  run.request_at(DSH_EVENT_STEP_END, 1, DSH_REQUEST_SAVE);
  run.request_at(DSH_EVENT_STEP_END, 4, DSH_REQUEST_SAVE, DSH_FROM_THIS_RANK);
  run.request_at(DSH_EVENT_RUN_START, 0, DSH_REQUEST_SAVE_FINAL);
  run.fit();
  EXPECT_THAT(run.checkpoints(), ElementsAre(1, 5, 6));
}

TEST(FitLoop, WhatAPluginLogsGoesIntoTheRowOfWhatIsRunning) {
  TinyRun run;
  run.config.loop.limits.epochs = 1;
  run.listeners.emplace_back([](const dsh_event& event, const dsh_run& service) {
    if (event.type == DSH_EVENT_EVAL_BATCH) service.log_metric(&service, "scored", 1, 1);
    if (event.type == DSH_EVENT_STEP_END) service.log_metric(&service, "trained", 1, 1);
  });
  run.fit();
  ASSERT_EQ(run.rows.size(), 2);
  EXPECT_TRUE(run.rows[0].contains("trained") && !run.rows[0].contains("scored"));
  EXPECT_TRUE(run.rows[1].contains("scored") && !run.rows[1].contains("trained"));
}

TEST(FitLoop, AValidationThatAStopCutsShortIsDoneAfterTheResume) {
  TinyRun run;
  run.request_at(DSH_EVENT_EVAL_START, 3, DSH_REQUEST_SUSPEND, DSH_FROM_THIS_RANK);
  EXPECT_EQ(run.fit(), kExitSuspended);
  EXPECT_THAT(run.history, ElementsAre("step 1", "step 2", "step 3", "save 3"));
  run.listeners.clear();
  run.config.loop.validate_every_epochs = 2;
  EXPECT_EQ(run.fit(), kExitFinished);
  EXPECT_THAT(only(run.history, "val"), ElementsAre("val 3", "val 6"));
}

TEST(FitLoop, ALateStepThatTurnsOutSkippedMakesNothingDue) {
  TinyRun run;
  run.config.step.late_checks = Wish::kOn;
  run.config.loop = {.limits = {.epochs = 1}, .validate_every = 2, .log_every = 2};
  run.weightless = {4, 5, 6, 7};
  run.request_at(DSH_EVENT_STEP_END, 2, DSH_REQUEST_SAVE);
  run.fit();
  EXPECT_THAT(run.history,
              ElementsAre("step 1", "step 2", "step 2", "row 2", "val 2", "epoch 1", "save 2"));
}

class Stops : public testing::TestWithParam<Wish> {};

TEST_P(Stops, AtEveryStepChangeNothing) {
  TinyRun unbroken;
  TinyRun broken;
  for (TinyRun* run : {&unbroken, &broken}) {
    run->config.data.shuffle = true;
    run->config.step.late_checks = GetParam();
    run->config.loop = {.limits = {.epochs = 3}, .validate_every = 4, .log_every = 2};
  }
  unbroken.fit();
  for (int64_t step = 0; step < 9; ++step) {
    broken.config.loop.stop_at_step = step;
    ASSERT_EQ(broken.fit(), kExitSuspended);
  }
  broken.config.loop.stop_at_step.reset();
  ASSERT_EQ(broken.fit(), kExitFinished);
  EXPECT_EQ(broken.weight, unbroken.weight);
  EXPECT_EQ(without_saves(broken.history), unbroken.history);
  EXPECT_EQ(broken.series("train/loss"), unbroken.series("train/loss"));
}

INSTANTIATE_TEST_SUITE_P(Checked, Stops, testing::Values(Wish::kOff, Wish::kOn),
                         [](const auto& each) { return each.param == Wish::kOn ? "Late" : "Now"; });

}  // namespace
}  // namespace dshost
