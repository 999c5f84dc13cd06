// PyTorch's StepLR, times a linear warm-up.
#include <cmath>
#include <dshost/sdk/schedule.hpp>

namespace {

class Step : public dshost::Schedule {
 public:
  using Schedule::Schedule;

  double rate(const dsh_schedule_point& point) override {
    const auto done = static_cast<double>(point.done);
    const double warmup = warmup_.length(point);
    const double ramp = done < warmup ? done / warmup : 1;
    return point.base_rate * ramp * std::pow(gamma_, std::floor(done / step_size_));
  }

 private:
  dshost::Warmup warmup_{host()};
  double step_size_ = host().option<double>("step-size");
  double gamma_ = host().option<double>("gamma");
};

}  // namespace

DSHOST_PLUGIN(Step, {
  "name": "step", "kind": "schedule", "help": "Reduces the learning rate at regular intervals",
  "options": [
    {"name": "step-size", "type": "int", "required": true, "min": 1,
     "help": "Steps (or epochs) between reductions of the learning rate"},
    {"name": "gamma", "type": "float", "default": 0.1, "min": 0, "max": 1,
     "help": "The factor by which each reduction multiplies the learning rate"},
    {"name": "warmup", "type": "int", "default": 0, "min": 0, "takes-share": true,
     "help": "Steps (or epochs) of linear warm-up, or a fraction of the schedule such as 0.05"}
  ]
});
