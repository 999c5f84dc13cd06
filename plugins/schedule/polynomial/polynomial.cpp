// transformers' get_polynomial_decay_schedule_with_warmup.
#include <cmath>
#include <dshost/sdk/schedule.hpp>

namespace {

class Polynomial : public dshost::Schedule {
 public:
  using Schedule::Schedule;

  double rate(const dsh_schedule_point& point) override {
    const auto done = static_cast<double>(point.done);
    const double total = known_total(point);
    if (end_rate_ >= point.base_rate) {
      throw dshost::UsageError("the rate would not fall: make --sched.end-lr less than --optim.lr");
    }
    if (done < warmup_) return point.base_rate * (done / warmup_);
    if (done >= total) return end_rate_;
    const double remaining = 1 - (done - warmup_) / (total - warmup_);
    return (point.base_rate - end_rate_) * std::pow(remaining, power_) + end_rate_;
  }

 private:
  double warmup_ = host().option<double>("warmup");
  double end_rate_ = host().option<double>("end-lr");
  double power_ = host().option<double>("power");
};

}  // namespace

DSHOST_PLUGIN(Polynomial, {
  "name": "polynomial", "kind": "schedule", "help": "Polynomial decay, after any warm-up",
  "options": [
    {"name": "warmup", "type": "int", "default": 0, "min": 0,
     "help": "Steps or epochs over which the rate rises from zero"},
    {"name": "power", "type": "float", "default": 1, "min": 1e-6, "help": "The exponent"},
    {"name": "end-lr", "type": "float", "default": 1e-7, "min": 0, "help": "The final rate"}
  ]
});
