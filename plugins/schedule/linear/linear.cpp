// transformers' get_linear_schedule_with_warmup.
#include <algorithm>
#include <dshost/sdk/schedule.hpp>

namespace {

class Linear : public dshost::Schedule {
 public:
  using Schedule::Schedule;

  double rate(const dsh_schedule_point& point) override {
    const auto done = static_cast<double>(point.done);
    const double total = known_total(point);
    const double warmup = warmup_.length(point);
    if (done < warmup) return point.base_rate * (done / warmup);
    return point.base_rate * std::max(0.0, (total - done) / std::max(1.0, total - warmup));
  }

 private:
  dshost::Warmup warmup_{host()};
};

}  // namespace

DSHOST_PLUGIN(Linear, {
  "name": "linear", "kind": "schedule", "help": "Linear decay to zero, after any warm-up",
  "options": [
    {"name": "warmup", "type": "int", "default": 0, "min": 0, "takes-share": true,
     "help": "Steps (or epochs) of linear warm-up, or a fraction of the schedule such as 0.05"}
  ]
});
