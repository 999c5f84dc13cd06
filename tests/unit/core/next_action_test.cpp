#include "core/loop/next_action.hpp"

#include <gtest/gtest.h>

namespace dshost {
namespace {

class NextAction : public testing::Test {
 protected:
  [[nodiscard]] Action next(uint32_t requests = 0, bool validates = true) const {
    return next_action(at, requests, config, validates);
  }

  LoopConfig config{.limits = {.steps = 100, .epochs = 4}, .log_every = 10};
  Position at{.step = 7, .epoch_started = true, .has_unlogged_steps = true};
};

TEST_F(NextAction, IsAStepUnlessSomethingIsDue) {
  EXPECT_EQ(next(), Action::kStep);
  EXPECT_EQ(next(Requests::kFinal), Action::kStep);
  EXPECT_EQ(next(DSH_REQUEST_SAVE_BEST), Action::kSaveAndStep);
}

TEST_F(NextAction, OnlyAnUpdateMakesARowOrAValidationDue) {
  config.validate_every = 20;
  at.step = 20;
  note_step(at, config, /*updated=*/false);
  EXPECT_EQ(next(), Action::kStep);
  note_step(at, config, /*updated=*/true);
  EXPECT_EQ(next(), Action::kLogRow);
  at.logs_row = false;
  EXPECT_EQ(next(), Action::kValidate);
}

TEST_F(NextAction, ValidatesBeforeAnEpochEndsAndOnlyOnceAStep) {
  at.epoch_end_due = true;
  EXPECT_EQ(next(), Action::kValidate);
  EXPECT_EQ(next(0, /*validates=*/false), Action::kEndEpoch);
  at.validated_step = at.step;
  EXPECT_EQ(next(), Action::kEndEpoch);
}

TEST_F(NextAction, AnEpochEndsWithoutValidationUnderAnotherCadence) {
  at.epoch_end_due = true;
  config.validate_every_epochs = 2;
  EXPECT_EQ(next(), Action::kEndEpoch);
  at.epoch = 1;
  EXPECT_EQ(next(), Action::kValidate);
  config.validate_every = 50;
  EXPECT_EQ(next(), Action::kEndEpoch);
}

TEST_F(NextAction, AStopGoesBeforeAValidationButNotBeforeTheEnd) {
  at.validation_due = true;
  EXPECT_EQ(next(DSH_REQUEST_SUSPEND), Action::kSuspendBeforeValidation);
  at = {.step = 100, .validated_step = 100};
  EXPECT_EQ(next(DSH_REQUEST_SUSPEND), Action::kFinish);
}

TEST_F(NextAction, ANamedStepStopsOnlyAfterItsValidation) {
  config.stop_at_step = at.step;
  at.validation_due = true;
  EXPECT_EQ(next(), Action::kValidate);
  at.validated_step = at.step;
  EXPECT_EQ(next(), Action::kSuspend);
}

TEST_F(NextAction, ARunClosesWithARowAndAValidation) {
  at.stopped_early = true;
  EXPECT_EQ(next(), Action::kLogClosingRow);
  at.has_unlogged_steps = false;
  EXPECT_EQ(next(), Action::kValidateClosing);
  at.validated_step = at.step;
  EXPECT_EQ(next(), Action::kFinish);
}

TEST_F(NextAction, AnEpochThatHasNotBegunCannotBeCutShort) {
  EXPECT_EQ(next(DSH_REQUEST_END_EPOCH), Action::kCutEpochShort);
  at.epoch_started = false;
  EXPECT_EQ(next(DSH_REQUEST_END_EPOCH), Action::kStep);
}

TEST_F(NextAction, ChangedDataIsCheckedBeforeAnythingIsSaved) {
  EXPECT_EQ(next(Requests::kCheckData | DSH_REQUEST_SAVE | DSH_REQUEST_SUSPEND),
            Action::kCheckData);
}

}  // namespace
}  // namespace dshost
