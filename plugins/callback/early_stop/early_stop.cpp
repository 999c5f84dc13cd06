// Finishes the run once a metric has stopped improving.
#include <dshost/sdk/metric_follower.hpp>
#include <sstream>

namespace {

class EarlyStop : public dshost::MetricFollower<> {
 public:
  explicit EarlyStop(dshost::Host host)
      : MetricFollower(host, "early-stop", "it could not stop early") {}

 private:
  static constexpr int64_t kNever = -1;

  void observe(double value) override {
    const int64_t step = run().progress->step;
    if (monitor().beats(value, best_, min_delta_)) {
      best_ = value;
      best_step_ = step;
      stalls_ = 0;
    } else {
      ++stalls_;
    }
    if (stalls_ == 0 || stalls_ < patience_ || step < min_steps_) return;
    host().info(reason());
    request(DSH_REQUEST_FINISH, DSH_FROM_ALL_RANKS);
  }

  [[nodiscard]] std::string reason() const {
    std::ostringstream text;
    text << "stopping early at step " << run().progress->step << ": " << monitor().name()
         << " has not " << (monitor().maximizes() ? "risen" : "fallen");
    if (min_delta_ > 0) text << " by more than " << min_delta_;
    text << " in " << stalls_ << (stalls_ == 1 ? " check" : " checks");
    if (best_step_ != kNever) text << " since it was " << best_ << " at step " << best_step_;
    return text.str();
  }

  void save(const dshost::State& state) const override {
    state.put("best", best_);
    state.put("best-step", best_step_);
    state.put("stalls", stalls_);
  }

  void load(const dshost::State& state, bool same_goal) override {
    if (!same_goal) return;
    state.get("best", best_);
    state.get("best-step", best_step_);
    state.get("stalls", stalls_);
  }

  int64_t patience_ = host().option<int64_t>("patience");
  double min_delta_ = host().option<double>("min-delta");
  int64_t min_steps_ = host().option<int64_t>("min-steps");

  double best_ = monitor().worst();
  int64_t best_step_ = kNever;
  int64_t stalls_ = 0;
};

}  // namespace

DSHOST_PLUGIN(EarlyStop, {
  "name": "early-stop", "kind": "callback",
  "help": "Ends the run early when a metric stops improving",
  "monitors": true, "steers": true,
  "options": [
    {"name": "monitor", "type": "string", "default": "val/loss",
     "help": "The metric to watch, in place of the run's --monitor"},
    {"name": "mode", "type": "choice", "choices": ["min", "max"],
     "help": "Whether a lower or a higher metric is better; known for common metrics"},
    {"name": "patience", "type": "int", "default": 3, "min": 0,
     "help": "Finish after this many validations in a row without improvement"},
    {"name": "min-delta", "type": "float", "default": 0, "min": 0,
     "help": "The metric must improve by more than this for it to count"},
    {"name": "min-steps", "type": "int", "default": 0, "min": 0,
     "help": "Never stop early before this step"}
  ]
});
