// Plays back the rates that dshost-export recorded from a scheduler written in Python.
#include <dshost/sdk/package.hpp>
#include <dshost/sdk/schedule.hpp>
#include <vector>

namespace {

std::vector<double> read_factors(const dshost::Host& host) {
  const auto model = host.setting<std::string>("model");
  if (!model.ends_with(".pt2")) {
    throw dshost::UsageError("the schedule 'recorded' needs a .pt2 file as MODEL");
  }
  const dshost::Package package(model);
  const auto tables = package.description().value("schedules", std::vector<std::string>());
  const auto table = host.option<size_t>("table");
  if (table >= tables.size()) {
    package.refuse("holds no recorded schedule " + std::to_string(table) +
                   "; choose another --sched.name");
  }
  std::vector<double> factors(package.size(tables[table]) / sizeof(double));
  package.read(tables[table], std::as_writable_bytes(std::span(factors)));
  return factors;
}

class Recorded : public dshost::Schedule {
 public:
  using Schedule::Schedule;

  double rate(const dsh_schedule_point& point) override {
    // By the total too, so that a run that is too long ends at its first step and not hours later.
    const int64_t needed = std::max(point.done + 1, point.total);
    if (needed > std::ssize(factors_)) {
      throw dshost::UsageError("the model's schedule was recorded for " +
                               std::to_string(factors_.size()) +
                               " learning rates, but this run needs " + std::to_string(needed) +
                               "; export it again with --set max-steps=N or max-epochs=N, or "
                               "choose another --sched.name");
    }
    return point.base_rate * factors_[point.done];
  }

 private:
  std::vector<double> factors_ = read_factors(host());
};

}  // namespace

DSHOST_PLUGIN(Recorded, {
  "name": "recorded", "kind": "schedule",
  "help": "Plays back the learning rates that dshost-export recorded from the model's scheduler",
  "options": [
    {"name": "table", "type": "int", "default": 0, "min": 0,
     "help": "Which recorded schedule to use, from 0, if the parameter groups have several"}
  ]
});
