// transformers' get_constant_schedule_with_warmup.
#include <dshost/sdk/schedule.hpp>

namespace {

class Constant : public dshost::Schedule {
 public:
  using Schedule::Schedule;

  double rate(const dsh_schedule_point& point) override {
    const auto done = static_cast<double>(point.done);
    const double warmup = warmup_.length(point);
    return done < warmup ? point.base_rate * (done / warmup) : point.base_rate;
  }

 private:
  dshost::Warmup warmup_{host()};
};

}  // namespace

DSHOST_PLUGIN(Constant, {
  "name": "constant", "kind": "schedule", "help": "A constant learning rate, after any warm-up",
  "options": [
    {"name": "warmup", "type": "int", "default": 0, "min": 0, "takes-share": true,
     "help": "Steps (or epochs) of linear warm-up, or a fraction of the schedule such as 0.05"}
  ]
});
