// Makes the run a trial of a search: reports each validation to a driver, and obeys its verdict.
#include <deque>
#include <dshost/sdk/plugin.hpp>
#include <dshost/sdk/state.hpp>
#include <nlohmann/json.hpp>

#include "driver.hpp"

namespace dshost::tune {
namespace {

using nlohmann::json;

std::string to_line(const json& report) {
  return report.dump(-1, ' ', false, json::error_handler_t::replace);
}

class Tune : public Plugin {
 public:
  explicit Tune(Host host) : Plugin(host) {
    // A trial's config.json names this plugin, and must work without a driver too.
    const auto socket = host.option<std::optional<int>>("socket");
    if (!socket) return;
    if (run().rank == 0) connect(*socket);
    // A failed run destroys no plugin, and the watcher must not outlive the run's services.
    on(DSH_EVENT_FAILURE, [this](const dsh_event&) { watcher_ = {}; });
    if (run().command != DSH_FIT) return;
    on(DSH_EVENT_LOAD, [this, host](const dsh_event& event) { load({host, event}); });
    on(DSH_EVENT_RUN_START, [this](const dsh_event&) { submit(); });
    on(DSH_EVENT_METRICS, [this](const dsh_event& row) { validated(row); });
    on(DSH_EVENT_SAVE, [this, host](const dsh_event& event) { save({host, event}); });
    on(DSH_EVENT_COMMITTED, [this](const dsh_event& event) { committed(*event.checkpoint); });
  }

 private:
  void connect(int socket) {
    const std::chrono::duration<double> linger(host().option<double>("linger"));
    watcher_ = watch(driver_.emplace(socket), linger, [this] {
      request(DSH_REQUEST_SUSPEND, DSH_FROM_THIS_RANK);
      host().warn("the search that started this trial is gone, so the trial stops");
    });
  }

  void validated(const dsh_event& row) {
    if (row.split != DSH_SPLIT_VAL) return;
    const dsh_progress& progress = *run().progress;
    json metrics = json::object();
    for (uint64_t i = 0; i < row.metric_count; ++i) {
      metrics[row.metric_names[i]] = row.metric_values[i];
    }
    const bool last =
        (row.flags & DSH_FLAG_CLOSING) != 0 || progress.step == progress.planned_steps;
    unanswered_ = {{"validation", ++validations_},
                   {"step", progress.step},
                   {"last", last},
                   {"metrics", std::move(metrics)},
                   {"checkpoint", nullptr}};
    if (saves_) {
      request(DSH_REQUEST_SAVE, DSH_FROM_ALL_RANKS);
      if (driver_) uncommitted_.push_back(unanswered_);
    }
    submit();
  }

  // Collective, so that a stop acts at this very boundary, on the weights that were scored.
  void submit() {
    if (unanswered_.is_null()) return;
    auto code = static_cast<double>(ask(unanswered_));
    host().check(run().sum_over_ranks(&run(), &code, 1));
    const auto verdict = static_cast<Verdict>(static_cast<int>(code));
    if (verdict == Verdict::kUnanswered) return request(DSH_REQUEST_SUSPEND, DSH_FROM_ALL_RANKS);
    // A run that has reached its end has not stopped early.
    if (verdict == Verdict::kStop && unanswered_.at("last") == false) {
      request(DSH_REQUEST_FINISH, DSH_FROM_ALL_RANKS);
    }
    unanswered_ = nullptr;
  }

  // Waiting for the answer keeps retention away from the checkpoint while the driver copies it.
  void committed(const dsh_checkpoint& checkpoint) {
    if (uncommitted_.empty() || uncommitted_.front().at("step") != checkpoint.step) return;
    json report = std::move(uncommitted_.front());
    uncommitted_.pop_front();
    report["checkpoint"] = checkpoint.path;
    if (ask(report) == Verdict::kStop) request(DSH_REQUEST_FINISH, DSH_FROM_THIS_RANK);
  }

  // The other ranks get kContinue, which is zero in a sum.
  Verdict ask(const json& report) {
    if (!driver_) return Verdict::kContinue;
    return driver_->ask(to_line(report), report.at("step"),
                        [this] { return run().stop_signal(&run()) != 0; });
  }

  // A validation is not repeated after a resume, so one that no driver judged travels along.
  void save(const State& state) const {
    state.put("validations", validations_);
    state.put_bytes("unanswered", to_line(unanswered_));
  }

  void load(const State& state) {
    state.get("validations", validations_);
    unanswered_ = json::parse(state.get_bytes("unanswered").value_or("null"));
  }

  bool saves_ = host().option<bool>("save");
  int64_t validations_ = 0;
  json unanswered_;
  std::deque<json> uncommitted_;
  std::optional<Driver> driver_;  // on rank 0
  std::jthread watcher_;
};

}  // namespace
}  // namespace dshost::tune

DSHOST_PLUGIN(dshost::tune::Tune, {
  "name": "tune", "kind": "callback",
  "help": "Reports validations to a search, such as dshost-tune, which may stop the run",
  "options": [
    {"name": "socket", "type": "int", "min": 0, "max": 1048576, "transient": true,
     "help": "The descriptor of a socket to the search, which dshost-tune sets; unset is off"},
    {"name": "save", "type": "bool", "default": true,
     "help": "Save a checkpoint at each validation, and report it once it is written"},
    {"name": "linger", "type": "duration", "default": 300, "min": 0, "max": 1e7,
     "help": "Seconds that a trial may take to save after its search has died, before it is killed"}
  ]
});
