// The command `rerun`: it trains up to one step again, shows that step, and saves nothing.
#include <c10/util/ScopeExit.h>

#include <iostream>

#include "core/inspect/step_report.hpp"
#include "core/loop/fit_parts.hpp"
#include "core/resume/rerun_start.hpp"
#include "core/store/model_state.hpp"

namespace dshost {

int rerun(Session& run) {
  const int64_t step = run.job.rerun_step.value();
  const auto lacks_step = [&](int64_t last) {
    return UsageError(c10::str("the run has no step ", step, "; it ends at step ", last));
  };
  if (const auto last = run.records.last_step_begun(); last && *last < step)
    throw lacks_step(*last);

  LoopState& state = run.progress.state;
  run.events.enter(Activity::kRestoring);
  const auto checkpoint = last_checkpoint_before(step, run.job, run.ranks);
  if (checkpoint) {
    run.saved.open(store::weights_and_state(*checkpoint), checkpoint->path());
  } else {
    run.saved.open_initial(run.config.start);
  }
  FitData data(run);
  run.events.enter(Activity::kRestoring);
  const StartPlan plan = plan_rerun({run.config.start, run.ranks, run.records}, checkpoint,
                                    data.conditions, data.files);
  FitParts parts(run, data, plan);
  parts.training.plan(/*length_may_differ=*/false);

  LoggedNorms history(run.job.run_dir, run.config.model.losses);
  const auto tell_outcome = c10::make_scope_exit([&] { history.tell_outcome(run.ranks.host()); });
  StepReport report({state, run.weights, history, run.requests,
                     parts.recheck ? &*parts.recheck : nullptr, std::cout},
                    step);
  parts.steps.inspect_with(report);
  start_plugins(run, parts.checkpointer, plan.checkpoint);
  const bool finished = make_loop(run, parts.training, parts.checkpointer, data.files)
                            .run(/*resumed=*/plan.checkpoint.has_value());
  if (report.has_printed()) return kExitFinished;
  if (finished) throw lacks_step(state.step);
  throw std::runtime_error(c10::str("stopped at step ", state.step, ", before step ", step));
}

}  // namespace dshost
