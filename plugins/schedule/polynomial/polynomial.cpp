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
    const double warmup = warmup_.length(point);
    if (end_rate_ >= point.base_rate) {
      throw dshost::UsageError(
          "the learning rate would not fall: make --sched.end-lr less than --optim.lr");
    }
    if (done < warmup) return point.base_rate * (done / warmup);
    if (done >= total) return end_rate_;
    const double remaining = 1 - (done - warmup) / (total - warmup);
    return (point.base_rate - end_rate_) * std::pow(remaining, power_) + end_rate_;
  }

 private:
  dshost::Warmup warmup_{host()};
  double end_rate_ = host().option<double>("end-lr");
  double power_ = host().option<double>("power");
};

}  // namespace

DSHOST_PLUGIN(Polynomial, {
  "name": "polynomial", "kind": "schedule", "help": "Polynomial decay, after any warm-up",
  "options": [
    {"name": "warmup", "type": "int", "default": 0, "min": 0, "takes-share": true,
     "help": "Steps (or epochs) of linear warm-up, or a fraction of the schedule such as 0.05"},
    {"name": "power", "type": "float", "default": 1, "min": 1e-6,
     "help": "The exponent of the decay; 1 is linear"},
    {"name": "end-lr", "type": "float", "default": 1e-7, "min": 0,
     "help": "The learning rate at the end of the schedule"}
  ]
});
