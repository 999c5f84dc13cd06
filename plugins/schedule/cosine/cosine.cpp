// transformers' get_cosine_schedule_with_warmup, with floors, and held past the schedule's end.
#include <algorithm>
#include <cmath>
#include <dshost/sdk/schedule.hpp>
#include <numbers>

namespace {

class Cosine : public dshost::Schedule {
 public:
  using Schedule::Schedule;

  double rate(const dsh_schedule_point& point) override {
    const auto done = static_cast<double>(point.done);
    const double total = known_total(point);
    const double warmup = warmup_.length(point);
    if (done < warmup) {
      return point.base_rate * (warmup_min_ + (1 - warmup_min_) * done / warmup);
    }
    const double progress = std::min(1.0, (done - warmup) / std::max(1.0, total - warmup));
    const double wave = (1 + std::cos(2 * std::numbers::pi * cycles_ * progress)) / 2;
    return point.base_rate * std::max(min_, wave);
  }

 private:
  dshost::Warmup warmup_{host()};
  double warmup_min_ = host().option<double>("warmup-min");
  double min_ = host().option<double>("min");
  double cycles_ = host().option<double>("cycles");
};

}  // namespace

DSHOST_PLUGIN(Cosine, {
  "name": "cosine", "kind": "schedule", "help": "Cosine decay, after any warm-up",
  "options": [
    {"name": "warmup", "type": "int", "default": 0, "min": 0, "takes-share": true,
     "help": "Steps (or epochs) of linear warm-up, or a fraction of the schedule such as 0.05"},
    {"name": "warmup-min", "type": "float", "default": 0, "min": 0, "max": 1,
     "help": "The learning rate at the start of the warm-up, as a fraction of --optim.lr"},
    {"name": "min", "type": "float", "default": 0, "min": 0, "max": 1,
     "help": "The lowest learning rate of the decay, as a fraction of --optim.lr"},
    {"name": "cycles", "type": "float", "default": 0.5, "min": 0, "max": 1e9,
     "help": "Periods of the cosine in the schedule; 0.5 goes once from the top to the bottom"}
  ]
});
