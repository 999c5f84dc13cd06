// The base of a learning-rate schedule. Needs no LibTorch.
#pragma once

#include <dshost/schedule.h>

#include <cmath>
#include <dshost/sdk/plugin.hpp>

namespace dshost {

// The option "warmup": an int with "takes-share", so either a count or a share of the schedule.
class Warmup {
 public:
  explicit Warmup(const Host& host) : given_(host.option<double>("warmup")) {}

  // In the unit of `point`. A share is rounded up, as transformers rounds its warmup_ratio.
  [[nodiscard]] double length(const dsh_schedule_point& point) const {
    if (given_ == 0 || given_ >= 1) return given_;
    if (point.total == 0) {
      throw UsageError(
          "--sched.warmup is a fraction of the run, but the run's length is unknown: give "
          "--sched.total or --max-steps, or a whole number for --sched.warmup");
    }
    return std::ceil(static_cast<double>(point.total) * given_);
  }

 private:
  double given_;
};

class Schedule : public Plugin {
 public:
  using Plugin::Plugin;

  virtual double rate(const dsh_schedule_point& point) = 0;

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_schedule kTable{.size = DSH_SCHEDULE_SIZE,
                                         .rate = forward<&Schedule::write_rate>};
    return id == DSH_SCHEDULE ? &kTable : Plugin::find_interface(id);
  }

 protected:
  // For schedules that cannot do without the run's length.
  static double known_total(const dsh_schedule_point& point) {
    if (point.total == 0) {
      throw UsageError(
          "the learning-rate schedule needs the run's length, which is unknown: give --sched.total "
          "or --max-steps");
    }
    return static_cast<double>(point.total);
  }

 private:
  void write_rate(const dsh_schedule_point* point, double* result) { *result = rate(*point); }
};

}  // namespace dshost
