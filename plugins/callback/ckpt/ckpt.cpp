// When to save and what to keep. The core does the writing.

#include <algorithm>
#include <chrono>
#include <deque>
#include <dshost/sdk/monitor.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <dshost/sdk/state.hpp>

#include "mirror/mirror.hpp"
#include "retention.hpp"

namespace dshost::ckpt {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Minutes = std::chrono::duration<double, std::chrono::minutes::period>;

class Ckpt : public Plugin {
 public:
  explicit Ckpt(Host host) : Plugin(host) {
    check_options();
    if (run().command != DSH_FIT) return;
    promise(DSH_PROMISE_NO_STEP_METRICS | DSH_PROMISE_LATE_CHECKS);
    on(DSH_EVENT_LOAD, [this](const dsh_event& event) { load(event); });
    on(DSH_EVENT_RUN_START, [this](const dsh_event&) {
      start();
      mirror_.start(rules_, run().progress->step);
    });
    on(DSH_EVENT_STEP_END, [this](const dsh_event& event) { end_step(event); });
    on(DSH_EVENT_METRICS, [this](const dsh_event& row) { score(row); });
    on(DSH_EVENT_EPOCH_END, [this](const dsh_event&) { end_epoch(); });
    on(DSH_EVENT_SAVE, [this](const dsh_event& event) { save(event); });
    on(DSH_EVENT_COMMITTED, [this](const dsh_event& event) { committed(event.checkpoint->step); });
    on(DSH_EVENT_RUN_END, [this](const dsh_event& event) { end_run(event); });
    on(DSH_EVENT_FAILURE, [this](const dsh_event&) { mirror_.fail(); });
  }

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_replica kTable{.size = DSH_REPLICA_SIZE,
                                        .restore = forward<&Ckpt::restore>,
                                        .catch_up = forward<&Ckpt::catch_up>};
    return id == DSH_REPLICA ? &kTable : Plugin::find_interface(id);
  }

 private:
  struct Uncommitted {
    int64_t step;
    Retention rules;
  };

  void check_options() const {
    if (best_only_ && (every_ > 0 || interval_ > Minutes::zero() || top_k_ == 0)) {
      throw UsageError(
          "--ckpt.best-only saves only the best: drop it, or drop --ckpt.every, "
          "--ckpt.every-minutes and --ckpt.top-k 0");
    }
    if (permanent_start_ > 0 && permanent_every_ == 0) {
      throw UsageError("--ckpt.permanent-start needs --ckpt.permanent-every");
    }
  }

  void restore(const dsh_restore* request) { mirror_.restore(*request); }

  void catch_up() { mirror_.catch_up(); }

  void load(const dsh_event& event) {
    const State state(host(), event);
    restored_step_ = event.checkpoint->step;
    rules_restored_ = state.get("newest", rules_.newest);
    state.get("best-steps", rules_.best.steps);
    state.get("best-costs", rules_.best.costs);
    std::vector<int64_t> progressions;
    state.get("permanent-progressions", progressions);
    // Release 1.0.0 lists the steps one by one.
    if (!state.get("permanent", rules_.permanent))
      rules_.permanent = from_progressions(progressions);
    State(host(), event, DSH_STATE_INCIDENTAL).get("recovery", rules_.recovery);
    ranked_by_ = state.get_bytes("goal").value_or("");
    if (rules_.best.steps.size() != rules_.best.costs.size()) {
      throw std::runtime_error(
          "this checkpoint's record of the best checkpoints is damaged; resume from another one "
          "with --resume PATH");
    }
  }

  void start() {
    last_save_ = last_whole_save_ = Clock::now();
    if (!restored_step_) return request_final_save();
    forget_missing_best();
    if (rank_ != 0) return;
    // A kill may have cut the last pruning short. Changed options wait for the next commit, so
    // that a mistyped one can still be taken back.
    if (!rules_restored_) return protect_earlier_saves();
    prune(rules_, *restored_step_);
  }

  // A score whose checkpoint is gone, or in another directory, must not keep new ones out.
  void forget_missing_best() {
    const std::vector<int64_t> ranked = rules_.best.steps;
    if (ranked.empty()) return;
    std::vector<double> present(ranked.size());
    if (rank_ == 0) {
      for (const auto& checkpoint : list()) {
        const auto found = std::ranges::find(ranked, checkpoint.step);
        if (found != ranked.end()) present[found - ranked.begin()] = 1;
      }
    }
    host().check(run().sum_over_ranks(&run(), present.data(), present.size()));
    for (size_t i = 0; i < ranked.size(); ++i) {
      if (present[i] != 0) continue;
      rules_.best.forget(ranked[i]);
      mirror_.spare(ranked[i]);
    }
  }

  // The run went on without this plugin for a while, and its user may count on any of these.
  void protect_earlier_saves() {
    for (const auto& checkpoint : list()) rules_.permanent.push_back(checkpoint.step);
  }

  void watch_clock() {
    const Clock::time_point now = Clock::now();
    if (interval_ > Minutes::zero() && now - last_save_ >= interval_) {
      request_save(DSH_REQUEST_SAVE, DSH_FROM_THIS_RANK);
      last_save_ = now;
    }
    if (recovery_ > Seconds::zero() && now - last_whole_save_ >= recovery_) {
      request(DSH_REQUEST_SAVE, DSH_FROM_THIS_RANK);
      asked_for_recovery_ = true;
      last_whole_save_ = now;
    }
  }

  void end_step(const dsh_event& event) {
    if (rank_ == 0) watch_clock();
    if ((event.flags & DSH_FLAG_SKIPPED) != 0) return;

    const int64_t step = run().progress->step;
    if (restored_step_) {
      restored_step_.reset();
      request_final_save();
    }
    const bool permanent = permanent_every_ > 0 && step >= permanent_start_ &&
                           (step - permanent_start_) % permanent_every_ == 0;
    if (permanent) rules_.permanent.push_back(step);
    if (permanent || (every_ > 0 && step % every_ == 0)) request_save(DSH_REQUEST_SAVE);
  }

  void end_epoch() {
    if (best_only_ || every_epochs_ == 0 || restored_step_) return;
    if (run().progress->epoch % every_epochs_ == 0) request_save(DSH_REQUEST_SAVE);
  }

  void score(const dsh_event& row) {
    const auto value = top_k_ > 0 ? monitor_.read(row) : std::nullopt;
    if (!value) return;
    // The best under an earlier goal is kept until the new goal has a checkpoint to offer.
    Ranking ranking = ranked_by_ == monitor_.goal() ? rules_.best : Ranking{};
    if (!ranking.offer(run().progress->step, monitor_.maximizes() ? -*value : *value, top_k_)) {
      return;
    }
    rules_.best = std::move(ranking);
    ranked_by_ = monitor_.goal();
    request_save(DSH_REQUEST_SAVE_BEST);
  }

  void request_final_save() {
    if (!best_only_) request_save(DSH_REQUEST_SAVE_FINAL);
  }

  void request_save(uint32_t reason, int32_t from = DSH_FROM_ALL_RANKS) {
    asked_for_periodic_ |= reason == DSH_REQUEST_SAVE;
    request(weights_only_ ? reason | DSH_REQUEST_WEIGHTS_ONLY : reason, from);
  }

  void save(const dsh_event& event) {
    rules_.newest = keep_ == 0 ? Retention::kAll : keep_;
    if (best_only_) rules_.newest = 0;
    rules_.best.truncate(top_k_);
    note_purpose(*event.checkpoint);

    const State state(host(), event);
    state.put("newest", rules_.newest);
    state.put("best-steps", rules_.best.steps);
    state.put("best-costs", rules_.best.costs);
    state.put("permanent-progressions", to_progressions(rules_.permanent));
    state.put_bytes("goal", ranked_by_);
    State(host(), event, DSH_STATE_INCIDENTAL).put("recovery", rules_.recovery);
    if (rank_ == 0) uncommitted_.push_back({event.checkpoint->step, rules_});
  }

  void note_purpose(const dsh_checkpoint& checkpoint) {
    const bool is_whole = (checkpoint.reasons & DSH_REQUEST_WEIGHTS_ONLY) == 0;
    const bool was_periodic = std::exchange(asked_for_periodic_, false);
    const bool is_recovery = is_whole && std::exchange(asked_for_recovery_, false) &&
                             !was_periodic && checkpoint.reasons == DSH_REQUEST_SAVE;
    // Only the latest two can still be there.
    if (rules_.recovery.size() > 1) rules_.recovery.erase(rules_.recovery.begin());
    std::erase(rules_.recovery, checkpoint.step);
    if (is_recovery) rules_.recovery.push_back(checkpoint.step);
    if (is_whole) last_whole_save_ = Clock::now();
    if (!is_recovery) last_save_ = Clock::now();
  }

  void committed(int64_t step) {
    const auto saved = std::ranges::find(uncommitted_, step, &Uncommitted::step);
    if (saved == uncommitted_.end()) return;
    mirror_.follow(saved->rules, step, prune(saved->rules, step));
    uncommitted_.erase(uncommitted_.begin(), saved + 1);
  }

  // Returns the steps that it has deleted.
  std::vector<int64_t> prune(const Retention& rules, int64_t committed) const {
    std::vector<Stored> stored;
    for (const auto& checkpoint : list()) {
      stored.push_back({checkpoint.step, (checkpoint.reasons & DSH_REQUEST_WEIGHTS_ONLY) == 0});
    }
    const Verdict verdict = judge(rules, stored, committed);
    // The link moves first, so that a kill in between leaves it pointing at something.
    if (verdict.best) host().check(store().link(&store(), kBestLink, *verdict.best));
    for (const int64_t step : verdict.remove) host().check(store().remove(&store(), step));
    return verdict.remove;
  }

  void end_run(const dsh_event& event) {
    const bool finished = (event.flags & DSH_FLAG_SUSPENDED) == 0;
    const bool wanted = best_only_ || (top_k_ > 0 && monitor_.was_named());
    if (finished && wanted && rank_ == 0 && rules_.best.steps.empty()) {
      host().warn("there is no best checkpoint: the run never reported a finite " +
                  monitor_.name());
    }
    mirror_.finish(!finished);
  }

  [[nodiscard]] const dsh_checkpoints& store() const {
    return host().service<dsh_checkpoints>(DSH_CHECKPOINTS);
  }

  // Without their paths, which last only for the visit.
  [[nodiscard]] std::vector<dsh_checkpoint> list() const {
    std::vector<dsh_checkpoint> found;
    const auto visit = [](void* context, const dsh_checkpoint* checkpoint) noexcept {
      static_cast<decltype(found)*>(context)->push_back(
          {DSH_CHECKPOINT_SIZE, checkpoint->reasons, checkpoint->step});
    };
    host().check(store().list(&store(), visit, &found));
    return found;
  }

  int64_t every_ = host().option<int64_t>("every");
  int64_t every_epochs_ = host().option<int64_t>("every-epochs");
  Minutes interval_{host().option<double>("every-minutes")};
  Seconds recovery_{host().option<double>("recovery")};
  int32_t rank_ = run().rank;
  int64_t keep_ = host().option<int64_t>("keep");
  size_t top_k_ = host().option<size_t>("top-k");
  Monitor monitor_{host(), "ckpt"};
  bool best_only_ = host().option<bool>("best-only");
  bool weights_only_ = host().option<bool>("weights-only");
  int64_t permanent_start_ = host().option<int64_t>("permanent-start");
  int64_t permanent_every_ = host().option<int64_t>("permanent-every");
  Mirror mirror_{host()};

  Retention rules_;
  std::string ranked_by_;  // the goal that rules_.best was scored under
  bool rules_restored_ = false;
  std::optional<int64_t> restored_step_;  // until the first update after a resume
  std::deque<Uncommitted> uncommitted_;
  Clock::time_point last_save_;
  Clock::time_point last_whole_save_;
  // Since the last save.
  bool asked_for_periodic_ = false;
  bool asked_for_recovery_ = false;
};

}  // namespace
}  // namespace dshost::ckpt

DSHOST_PLUGIN(dshost::ckpt::Ckpt, {
  "name": "ckpt", "kind": "callback", "help": "Saves checkpoints and keeps the newest and the best",
  "monitors": true,
  "options": [
    {"name": "every", "type": "int", "default": 0, "min": 0,
     "help": "Also save a checkpoint every N steps; 0 is off"},
    {"name": "every-epochs", "type": "int", "default": 1, "min": 0,
     "help": "Save a checkpoint every N epochs; 0 is off"},
    {"name": "every-minutes", "type": "float", "default": 0, "min": 0,
     "help": "Also save a checkpoint this many minutes after the last one; 0 is off"},
    {"name": "recovery", "type": "duration", "default": 600, "min": 0,
     "help": "Seconds without a save after which a temporary checkpoint is made; 0 is off"},
    {"name": "keep", "type": "int", "default": 3, "min": 0,
     "help": "How many of the newest checkpoints to keep; 0 keeps all"},
    {"name": "top-k", "type": "int", "default": 1, "min": 0,
     "help": "How many of the best checkpoints, by the monitored metric, to keep; 0 is off"},
    {"name": "monitor", "type": "string",
     "help": "The metric that decides which checkpoints are best; by default --monitor"},
    {"name": "mode", "type": "choice", "choices": ["min", "max"],
     "help": "Whether a lower or a higher metric is better; known for common metrics"},
    {"name": "best-only", "type": "bool", "default": false,
     "help": "Save and keep only the best checkpoints, and those of --ckpt.permanent-every"},
    {"name": "weights-only", "type": "bool", "default": false,
     "help": "Save only the weights, which cannot resume a run; a stop still saves everything"},
    {"name": "permanent-start", "type": "int", "default": 0, "min": 0,
     "help": "The step from which --ckpt.permanent-every counts"},
    {"name": "permanent-every", "type": "int", "default": 0, "min": 0,
     "help": "Every N steps, save a checkpoint that is never deleted; 0 is off"},
    {"name": "mirror", "type": "address",
     "help": "Back the run up to this folder or rclone remote, and resume from it if needed",
     "credentials": "Name a remote from `rclone config`, or set RCLONE_BACKEND_PARAMETER variables"},
    {"name": "mirror-wait", "type": "duration", "min": 0, "max": 1e7,
     "help": "How long the exit waits for the mirror; by default 1m after a stop, 30m at the end"},
    {"name": "mirror-run", "type": "string", "transient": true,
     "help": "Which run's folder in the mirror to restore; needed only if dshost asks for it"}
  ]
});
