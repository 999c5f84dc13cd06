#include "core/resume/start.hpp"

#include <c10/util/StringUtil.h>

#include <dshost/sdk/run_layout.hpp>

#include "core/resume/conditions.hpp"
#include "core/store/model_state.hpp"

namespace dshost {

namespace fs = std::filesystem;
using nlohmann::json;

Start::Start(const Uses& uses)
    : uses_(uses),
      restored_(restore_from_replicas(uses.job, uses.plugins, uses.records, uses.config.resume,
                                      uses.limits)) {
  if (!uses.ranks.leads()) return;
  uses.writer.store().recover();
  has_claimed_ = uses.records.is_empty() && !uses.config.resume.names_a_checkpoint();
  if (has_claimed_) uses.writer.set_run_id(uses.records.claim_for_training(nullptr));
}

void Start::open_saved_weights(SavedWeights& saved) {
  std::string own;
  if (uses_.ranks.leads() && finished_summary()) {
    own = uses_.records.path() / kModelFile;
  } else if (uses_.ranks.leads() && find_checkpoint()) {
    own = find_checkpoint().value().path();
  }
  const fs::path path = uses_.ranks.gather(own).front();
  if (path.empty()) return saved.open_initial(uses_.config);
  if (path.filename() != kModelFile) {
    return saved.open(store::weights_and_state(store::Checkpoint(path)), path);
  }
  // A finished run is only compared with the command, but its state may decide what the data gives.
  const fs::path result = uses_.records.path() / kModelFile;
  const bool may_have_state = listens_to(uses_.plugins.of_kind("model"), DSH_EVENT_SAVE);
  saved.open(may_have_state && exists(result) ? store::open_weights(result) : store::TensorSet(),
             {});
}

bool Start::is_automatic() const {
  return uses_.config.resume.is_auto() || restored_.replaces_named_start;
}

std::optional<json> Start::finished_summary() const {
  return is_automatic() ? uses_.records.complete_summary(uses_.limits) : std::nullopt;
}

// Only once, since it verifies every byte.
std::optional<store::Checkpoint>& Start::find_checkpoint() {
  if (!std::exchange(has_looked_, true) && !restored_.checkpoint) {
    restored_.checkpoint = uses_.records.find_checkpoint(uses_.config.resume);
  }
  return restored_.checkpoint;
}

StartPlan Start::plan(const json& conditions, DataFiles& files, bool reopens_finished) {
  // Rank 0 alone looks, since ranks could see a shared file system differently.
  constexpr const char* kFinished = "finished";  // no absolute path reads so
  StartPlan plan = uses_.ranks.leads() ? look(conditions, reopens_finished) : StartPlan{};
  const std::string path = plan.checkpoint ? plan.checkpoint->path().string() : "";
  const std::string verdict = uses_.ranks.gather(plan.already_finished ? kFinished : path).front();
  if (verdict == kFinished) {
    let_replicas_catch_up(uses_.plugins);
    return {.already_finished = true};
  }
  plan.conditions = conditions;
  if (verdict.empty()) {
    files.go_on_from({});
    return plan;
  }

  if (!plan.checkpoint) plan.checkpoint.emplace(verdict);
  const store::CheckpointInfo& saved = plan.checkpoint->info();
  const json& before = saved.loop.at("conditions");
  refuse_changes(files.go_on_from(saved.loop.value("data", json())), verdict);
  plan.length_may_differ = limits_differ(saved) || length_may_differ(before, conditions);
  plan.order_differs = order_differs(before, conditions);
  carry_over(before, plan.conditions);
  return plan;
}

StartPlan Start::look(const json& conditions, bool reopens_finished) {
  const RunRecords& records = uses_.records;
  const std::string place = "the run in " + records.path().string();
  if (const auto summary = finished_summary(); summary && !reopens_finished) {
    restored_.checkpoint.reset();
    refuse_changes(changes_of_result(summary->at("conditions"), conditions), place);
    uses_.ranks.host().info(c10::str(
        place, " has already finished, at step ", summary->at("step").dump(),
        summary->at("stopped_early") == true ? "; it stopped early, and --resume last continues it"
                                             : ""));
    return {.already_finished = true};
  }

  StartPlan plan{.checkpoint = std::exchange(find_checkpoint(), std::nullopt)};
  if (!plan.checkpoint) {
    if (!is_automatic() || !records.finished_summary()) return plan;
    throw UsageError(place + " finished without a checkpoint, so it cannot go on; use its " +
                     kModelFile + " with --init-from");
  }
  const std::string path = plan.checkpoint->path();
  if (!plan.checkpoint->can_resume()) {
    throw UsageError(path + " holds only weights, so it cannot resume a run; use --init-from");
  }
  const json& saved = plan.checkpoint->info().loop;
  refuse_changes(changes_of_result(saved.at("conditions"), conditions), path);
  if (const auto changes = changes_of_rounding(saved.at("conditions"), conditions);
      !changes.empty()) {
    uses_.ranks.warn_once("this run will not match an unbroken one bit for bit:" + changes);
  }
  refuse_limit_behind(saved.at("state"), path);
  return plan;
}

void Start::refuse_changes(const std::string& changes, const std::string& origin) const {
  if (changes.empty()) return;
  const std::string message =
      "settings that alter the result differ from " + origin + ":" + changes;
  if (!uses_.config.allows_changes) {
    throw UsageError(message +
                     "\nPass --allow-changes to go on with them, or use another --run-dir.");
  }
  uses_.ranks.warn_once(message);
}

// A limit that was left off the command would otherwise end the run where it stands.
void Start::refuse_limit_behind(const LoopState& state, const std::string& origin) const {
  const auto& [steps, epochs] = uses_.limits;
  const int64_t epochs_begun = state.epoch + (state.epoch_step > 0 ? 1 : 0);
  if (steps && *steps < state.step) {
    throw UsageError(c10::str(origin, " is at step ", state.step, ", past --max-steps ", *steps));
  }
  if (epochs && *epochs < epochs_begun) {
    throw UsageError(
        c10::str(origin, " has reached epoch ", epochs_begun, ", past --max-epochs ", *epochs));
  }
}

bool Start::limits_differ(const store::CheckpointInfo& saved) const {
  return std::ranges::any_of(std::array{"max-steps", "max-epochs"}, [&](const char* name) {
    return saved.settings.value(name, json()) != uses_.job.settings.at(name);
  });
}

void Start::adapt(const StartPlan& plan, LoopState& state) const {
  if (!uses_.config.resume.is_auto()) state.stopped_early = false;
  if (!plan.order_differs || state.epoch_step == 0 || state.epoch_end_due) return;
  uses_.ranks.warn_once("the data's order has changed, so this epoch begins again");
  state.cursor = 0;
  state.epoch_step = 0;
}

void Start::claim(StartPlan& plan, TimeSpent& time) const {
  uses_.ranks.barrier();  // claiming may move what other ranks are reading
  if (uses_.ranks.leads() && !has_claimed_) {
    uses_.writer.set_run_id(
        uses_.records.claim_for_training(plan.checkpoint ? &*plan.checkpoint : nullptr));
  }
  uses_.ranks.barrier();
  if (!plan.checkpoint) {
    if (uses_.ranks.leads()) time.began_at = std::min(time.began_at, uses_.records.claimed_at());
    return;
  }
  uses_.ranks.host().info("resuming from " + plan.checkpoint->path().string());
  const int64_t step = plan.checkpoint->info().step;
  plan.checkpoint.emplace(uses_.writer.store().path_of(step));
}

}  // namespace dshost
