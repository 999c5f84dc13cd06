// The schedule of "Attention Is All You Need", scaled by the base rate.
#include <algorithm>
#include <cmath>
#include <dshost/sdk/schedule.hpp>

namespace {

class Rsqrt : public dshost::Schedule {
 public:
  using Schedule::Schedule;

  double rate(const dsh_schedule_point& point) override {
    constexpr double kFloor = 1e-7;
    const auto done = static_cast<double>(point.done);
    const double warmup = warmup_.length(point);
    const double ramp = done < warmup ? done / warmup : 1;
    // Without a warm-up the first update would divide by zero: it takes the rate of the second.
    const double decay = std::sqrt(std::max({warmup, done, 1.0}));
    return std::max(point.base_rate * ramp / decay / std::sqrt(hidden_), kFloor);
  }

 private:
  dshost::Warmup warmup_{host()};
  double hidden_ = host().option<double>("hidden");
};

}  // namespace

DSHOST_PLUGIN(Rsqrt, {
  "name": "rsqrt", "kind": "schedule", "help": "Inverse square root decay, after any warm-up",
  "options": [
    {"name": "warmup", "type": "int", "default": 0, "min": 0, "takes-share": true,
     "help": "Steps (or epochs) of linear warm-up, or a fraction of the schedule such as 0.05"},
    {"name": "hidden", "type": "int", "default": 1, "min": 1,
     "help": "The model's hidden size; the learning rate is divided by its square root"}
  ]
});
