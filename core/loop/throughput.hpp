// Samples a second while training, callbacks and checkpoint pauses included, validation not.
#pragma once

#include <cstdint>
#include <utility>

namespace dshost {

class Throughput {
 public:
  void restart_clock(int64_t now_ns) { last_ns_ = now_ns; }

  void count_step(int64_t samples, int64_t now_ns) {
    const int64_t took = now_ns - std::exchange(last_ns_, now_ns);
    recent_.add(samples, took);
    (++steps_ <= kWarmUpSteps ? warm_up_ : steady_).add(samples, took);
  }

  // Since it was last taken, or 0.
  double take_recent() { return std::exchange(recent_, {}).rate(); }

  [[nodiscard]] double steady() const {
    return (steps_ > kWarmUpSteps ? steady_ : warm_up_).rate();
  }

 private:
  // The first steps compile kernels and fault memory in.
  static constexpr int64_t kWarmUpSteps = 10;

  struct Stretch {
    int64_t samples = 0;
    int64_t nanoseconds = 0;

    void add(int64_t more_samples, int64_t more_nanoseconds) {
      samples += more_samples;
      nanoseconds += more_nanoseconds;
    }
    [[nodiscard]] double rate() const {
      return nanoseconds > 0 ? 1e9 * static_cast<double>(samples) / static_cast<double>(nanoseconds)
                             : 0;
    }
  };

  int64_t last_ns_ = 0;
  int64_t steps_ = 0;
  Stretch recent_;
  Stretch warm_up_;
  Stretch steady_;
};

}  // namespace dshost
