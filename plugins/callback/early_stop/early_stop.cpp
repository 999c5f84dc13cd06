// Finishes the run once a metric has stopped improving.
#include <dshost/sdk/monitor.hpp>
#include <dshost/sdk/state.hpp>
#include <sstream>

namespace {

class EarlyStop : public dshost::Plugin {
 public:
  explicit EarlyStop(dshost::Host host) : Plugin(host) {
    if (run().command != DSH_FIT) return;
    on(DSH_EVENT_METRICS, [this](const dsh_event& row) {
      const auto value = monitor_.read(row);
      if (value && (row.flags & DSH_FLAG_CLOSING) == 0) observe(*value);
    });
    on(DSH_EVENT_SAVE, [this, host](const dsh_event& event) { save({host, event}); });
    on(DSH_EVENT_LOAD, [this, host](const dsh_event& event) { load({host, event}); });
    on(DSH_EVENT_RUN_END, [this, host](const dsh_event& event) {
      const bool suspended = (event.flags & DSH_FLAG_SUSPENDED) != 0;
      if (last_step_ != kNever || suspended || run().rank != 0) return;
      host.warn("the run never reported " + monitor_.name() +
                "; without validation, use --early-stop.monitor train/loss");
    });
  }

 private:
  static constexpr int64_t kNever = -1;

  void observe(double value) {
    last_step_ = run().progress->step;
    if (monitor_.beats(value, best_, min_delta_)) {
      best_ = value;
      best_step_ = last_step_;
      stalls_ = 0;
    } else {
      ++stalls_;
    }
    if (stalls_ == 0 || stalls_ < patience_ || last_step_ < min_steps_) return;
    host().info(reason());
    request(DSH_REQUEST_FINISH, DSH_FROM_ALL_RANKS);
  }

  [[nodiscard]] std::string reason() const {
    std::ostringstream text;
    text << "stopping early at step " << last_step_ << ": " << monitor_.name() << " has not "
         << (monitor_.maximizes() ? "risen" : "fallen");
    if (min_delta_ > 0) text << " by more than " << min_delta_;
    text << " in " << stalls_ << (stalls_ == 1 ? " check" : " checks");
    if (best_step_ != kNever) text << " since it was " << best_ << " at step " << best_step_;
    return text.str();
  }

  void save(const dshost::State& state) const {
    state.put_bytes("goal", monitor_.goal());
    state.put("best", best_);
    state.put("best-step", best_step_);
    state.put("last-step", last_step_);
    state.put("stalls", stalls_);
  }

  void load(const dshost::State& state) {
    if (state.get_bytes("goal") != monitor_.goal()) return;
    state.get("best", best_);
    state.get("best-step", best_step_);
    state.get("last-step", last_step_);
    state.get("stalls", stalls_);
  }

  dshost::Monitor monitor_{host(), "early-stop"};
  int64_t patience_ = host().option<int64_t>("patience");
  double min_delta_ = host().option<double>("min-delta");
  int64_t min_steps_ = host().option<int64_t>("min-steps");

  double best_ = monitor_.worst();
  int64_t best_step_ = kNever;
  int64_t last_step_ = kNever;  // of the latest check
  int64_t stalls_ = 0;
};

}  // namespace

DSHOST_PLUGIN(EarlyStop, {
  "name": "early-stop", "kind": "callback",
  "help": "Finishes the run when a metric stops improving",
  "options": [
    {"name": "monitor", "type": "string", "default": "val/loss", "help": "The metric to watch"},
    {"name": "mode", "type": "choice", "choices": ["min", "max"], "default": "min",
     "help": "Whether lower or higher is better"},
    {"name": "patience", "type": "int", "default": 3, "min": 0,
     "help": "Finish after this many validations in a row without improvement"},
    {"name": "min-delta", "type": "float", "default": 0, "min": 0,
     "help": "An improvement must be greater than this"},
    {"name": "min-steps", "type": "int", "default": 0, "min": 0,
     "help": "Never finish before this step"}
  ]
});
