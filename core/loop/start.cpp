#include "core/loop/start.hpp"

#include <c10/util/StringUtil.h>

#include "core/job.hpp"
#include "core/loop/continuity.hpp"
#include "core/loop/limits.hpp"
#include "core/store/run_files.hpp"

namespace dshost {
namespace {

using nlohmann::json;

// A limit that was left off the command would otherwise end the run where it stands.
void refuse_limit_behind(const Context& context, const LoopState& state,
                         const std::string& origin) {
  const Limits limits(context.settings);
  const int64_t epochs_begun = state.epoch + (state.epoch_step > 0 ? 1 : 0);
  if (limits.steps && *limits.steps < state.step) {
    throw UsageError(
        c10::str(origin, " is at step ", state.step, ", past --max-steps ", *limits.steps));
  }
  if (limits.epochs && *limits.epochs < epochs_begun) {
    throw UsageError(c10::str(origin, " has reached epoch ", epochs_begun, ", past --max-epochs ",
                              *limits.epochs));
  }
}

// Rank 0 alone looks, since ranks could see a shared file system differently.
Start look_for_start(const Context& context, const RunDirectory& directory,
                     const Restored& restored, const json& conditions) {
  const std::string place = context.job.run_dir.string();
  const bool automatic =
      context.settings.get<std::string>("resume") == "auto" || restored.replaces_named_start;
  const std::optional<json> finished = automatic ? directory.finished_summary() : std::nullopt;
  if (finished && is_complete(context, *finished)) {
    check_result(context, finished->at("conditions"), conditions, "the run in " + place);
    context.host.info(c10::str(
        "the run in ", place, " has already finished, at step ", finished->at("step").dump(),
        finished->at("stopped_early") == true ? "; it stopped early, and --resume last goes on"
                                              : ""));
    return {.already_finished = true};
  }

  Start start{.checkpoint =
                  restored.checkpoint ? restored.checkpoint : directory.find_checkpoint()};
  if (!start.checkpoint) {
    if (!finished) return start;
    throw UsageError("the run in " + place +
                     " finished without a checkpoint, so it cannot go on; " + "use its " +
                     kModelFile + " with --init-from");
  }
  const std::string path = start.checkpoint->path();
  if (!start.checkpoint->can_resume()) {
    throw UsageError(path + " holds only weights, so it cannot resume a run; use --init-from");
  }
  const json& before = start.checkpoint->info().loop.at("conditions");
  check_result(context, before, conditions, path);
  warn_of_rounding(context, before, conditions);
  refuse_limit_behind(context, start.checkpoint->info().loop.at("state"), path);
  return start;
}

}  // namespace

bool is_complete(const Context& context, const json& summary) {
  return summary.at("stopped_early") == true ||
         Limits(context.settings).reached(summary.at("step"), summary.at("epoch"));
}

Start agree_on_start(const Context& context, const RunDirectory& directory,
                     const Restored& restored, const json& conditions) {
  constexpr const char* kFinished = "finished";  // no absolute path reads so
  Start start;
  if (context.leads()) start = look_for_start(context, directory, restored, conditions);
  const std::string path = start.checkpoint ? start.checkpoint->path().string() : "";
  const std::string verdict =
      context.ranks().gather(start.already_finished ? kFinished : path).front();
  if (verdict == kFinished) {
    let_replicas_catch_up(context);
    return {.already_finished = true};
  }
  if (!context.leads() && !verdict.empty()) start.checkpoint.emplace(verdict);
  return start;
}

bool length_may_differ(const Context& context, const store::Checkpoint& checkpoint,
                       const json& conditions) {
  const store::CheckpointInfo& info = checkpoint.info();
  const auto differs = [&](const char* name) {
    return info.settings.value(name, json()) != context.job.settings.at(name);
  };
  json result = conditions.at("result");
  for (const auto& [name, value] : conditions.at("result").items()) {
    if (name.ends_with(" samples)")) result.erase(name);  // a hash, which may differ by rounding
  }
  return differs("max-steps") || differs("max-epochs") ||
         !list_changes(info.loop.at("conditions").at("result"), result).empty();
}

void adapt_restored_state(Context& context, const json& conditions_before, const json& conditions) {
  LoopState& state = context.state;
  if (context.settings.get<std::string>("resume") != "auto") state.stopped_early = false;

  if (state.epoch_step == 0 || state.epoch_end_due || !order_differs(conditions_before, conditions))
    return;
  context.warn_once("the data's order has changed, so this epoch begins again");
  state.cursor = 0;
  state.epoch_step = 0;
}

}  // namespace dshost
