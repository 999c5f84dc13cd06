// The base of a learning-rate schedule. Needs no LibTorch.
#pragma once

#include <dshost/schedule.h>

#include <dshost/sdk/plugin.hpp>

namespace dshost {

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
      throw UsageError("the length of this run is unknown: give --sched.total or --max-steps");
    }
    return static_cast<double>(point.total);
  }

 private:
  void write_rate(const dsh_schedule_point* point, double* result) { *result = rate(*point); }
};

}  // namespace dshost
