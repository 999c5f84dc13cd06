// When a run is complete.
#pragma once

#include <algorithm>
#include <dshost/sdk/host.hpp>
#include <optional>
#include <string>

namespace dshost {

struct Limits {
  [[nodiscard]] bool reached(int64_t step, int64_t epoch) const {
    return (steps && step >= *steps) || (epochs && epoch >= *epochs);
  }

  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;
};

// A limit on an epoch's steps or an evaluation's batches: a count, or a share of them all.
class BatchLimit {
 public:
  BatchLimit() = default;
  BatchLimit(std::string option, std::optional<double> value)
      : name_(std::move(option)), value_(value) {}

  [[nodiscard]] bool is_zero() const { return value_ == 0; }

  // `all` is unknown for a stream. A share is rounded down, but not to nothing.
  [[nodiscard]] std::optional<int64_t> of(std::optional<int64_t> all) const {
    if (!value_) return std::nullopt;
    if (*value_ == 0 || *value_ >= 1) return static_cast<int64_t>(std::min(*value_, 1e18));
    if (!all) {
      throw UsageError("--" + name_ +
                       " cannot be a fraction, since the data is a stream of unknown length; give "
                       "a whole number");
    }
    return std::max<int64_t>(1, static_cast<int64_t>(*value_ * static_cast<double>(*all)));
  }

 private:
  std::string name_;
  std::optional<double> value_;
};

// The lower of two limits, either of which may be absent.
inline std::optional<int64_t> tighter(std::optional<int64_t> a, std::optional<int64_t> b) {
  if (a && b) return std::min(*a, *b);
  return a ? a : b;
}

}  // namespace dshost
