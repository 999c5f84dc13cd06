// PyTorch's ReduceLROnPlateau, times a linear warm-up.
#include <algorithm>
#include <dshost/sdk/metric_follower.hpp>
#include <dshost/sdk/schedule.hpp>

namespace {

class Plateau : public dshost::MetricFollower<dshost::Schedule> {
 public:
  explicit Plateau(dshost::Host host)
      : MetricFollower(host, "sched", "the learning rate was never reduced") {}

  // Cuts are counted rather than applied, so that a resumed run may change --optim.lr.
  double rate(const dsh_schedule_point& point) override {
    double rate = point.base_rate;
    for (int64_t i = 0; i < cuts_; ++i) {
      const double lower = std::max(rate * factor_, min_rate_);
      if (rate - lower <= epsilon_) break;
      rate = lower;
    }
    const auto done = static_cast<double>(point.done);
    const double warmup = warmup_.length(point);
    return done < warmup ? rate * (done / warmup) : rate;
  }

 private:
  [[nodiscard]] bool improves(double value) const {
    if (!relative_) return monitor().beats(value, best_, threshold_);
    return monitor().beats(value,
                           best_ * (monitor().maximizes() ? 1 + threshold_ : 1 - threshold_));
  }

  void observe(double value) override {
    if (improves(value)) {
      best_ = value;
      stalls_ = 0;
    } else {
      ++stalls_;
    }
    if (cooling_ > 0) {
      --cooling_;
      stalls_ = 0;
    }
    if (stalls_ > patience_) {
      ++cuts_;
      cooling_ = cooldown_;
      stalls_ = 0;
    }
  }

  void save(const dshost::State& state) const override {
    state.put("best", best_);
    state.put("stalls", stalls_);
    state.put("cooling", cooling_);
    state.put("cuts", cuts_);
  }

  void load(const dshost::State& state, bool same_goal) override {
    state.get("cuts", cuts_);
    state.get("cooling", cooling_);
    if (!same_goal) return;
    state.get("best", best_);
    state.get("stalls", stalls_);
  }

  dshost::Warmup warmup_{host()};
  double factor_ = host().option<double>("factor");
  int64_t patience_ = host().option<int64_t>("patience");
  double threshold_ = host().option<double>("threshold");
  bool relative_ = host().option<std::string>("threshold-mode") == "rel";
  int64_t cooldown_ = host().option<int64_t>("cooldown");
  double min_rate_ = host().option<double>("min-lr");
  double epsilon_ = host().option<double>("eps");

  double best_ = monitor().worst();
  int64_t stalls_ = 0;
  int64_t cooling_ = 0;
  int64_t cuts_ = 0;
};

}  // namespace

DSHOST_PLUGIN(Plateau, {
  "name": "plateau", "kind": "schedule",
  "help": "Reduces the learning rate when a metric stops improving",
  "monitors": true,
  "options": [
    {"name": "monitor", "type": "string", "default": "val/loss",
     "help": "The metric to watch, in place of the run's --monitor"},
    {"name": "mode", "type": "choice", "choices": ["min", "max"],
     "help": "Whether a lower or a higher metric is better; known for common metrics"},
    {"name": "factor", "type": "float", "default": 0.1, "min": 0, "max": 1,
     "help": "The factor by which each reduction multiplies the learning rate"},
    {"name": "patience", "type": "int", "default": 10, "min": 0,
     "help": "Validations without improvement to allow; the next one reduces the learning rate"},
    {"name": "threshold", "type": "float", "default": 1e-4, "min": 0,
     "help": "The smallest change of the metric that counts as an improvement"},
    {"name": "threshold-mode", "type": "choice", "choices": ["rel", "abs"], "default": "rel",
     "help": "Whether --sched.threshold is relative to the best value, or absolute"},
    {"name": "cooldown", "type": "int", "default": 0, "min": 0,
     "help": "Validations after a reduction that do not count towards --sched.patience"},
    {"name": "min-lr", "type": "float", "default": 0, "min": 0,
     "help": "The learning rate is never reduced below this"},
    {"name": "eps", "type": "float", "default": 1e-8, "min": 0,
     "help": "Skip a reduction that would change the learning rate by no more than this"},
    {"name": "warmup", "type": "int", "default": 0, "min": 0, "takes-share": true,
     "help": "Steps (or epochs) of linear warm-up, or a fraction of the schedule such as 0.05"}
  ]
});
