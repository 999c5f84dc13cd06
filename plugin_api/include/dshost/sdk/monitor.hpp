// The metric that a plugin watches, named by its options `monitor` and `mode` (min or max).
#pragma once

#include <dshost/routine.h>

#include <dshost/sdk/plugin.hpp>
#include <limits>
#include <optional>
#include <string>

namespace dshost {

// Reads the metric that the plugin's options `monitor` and `mode` (min or max) name.
class Monitor {
 public:
  // `scope` is the prefix of the plugin's flags, for messages. If the option `monitor` is unset,
  // this watches val/loss and does not mind its absence.
  Monitor(const Host& host, std::string scope)
      : scope_(std::move(scope)),
        named_(host.option<std::optional<std::string>>("monitor")),
        name_(named_.value_or("val/loss")),
        maximize_(host.option<std::string>("mode") == "max") {}

  // The value in a DSH_EVENT_METRICS row. Names that begin with train/ are read from training
  // rows, and all others from validations.
  [[nodiscard]] std::optional<double> read(const dsh_event& row) const {
    const bool training = name_.starts_with("train/");
    if (row.split != (training ? DSH_SPLIT_TRAIN : DSH_SPLIT_VAL)) return std::nullopt;
    const auto value = find_metric(row, name_);
    if (value || !named_) return value;
    const uint32_t other_rows =
        name_.ends_with("_epoch") ? DSH_FLAG_PART_OF_EPOCH : DSH_FLAG_WHOLE_EPOCH;
    if ((row.flags & other_rows) != 0) return std::nullopt;

    std::string names;
    for (uint64_t i = 0; i < row.metric_count; ++i) {
      names += (i == 0 ? "" : ", ") + std::string(row.metric_names[i]);
    }
    throw UsageError("--" + scope_ + ".monitor: " + (training ? "training" : "validation") +
                     " has no metric '" + name_ + "'; it has " + names);
  }

  // Whether `value` is better than `other` by more than `margin`. NaN never is.
  [[nodiscard]] bool beats(double value, double other, double margin = 0) const {
    return maximize_ ? value > other + margin : value < other - margin;
  }

  [[nodiscard]] double worst() const {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    return maximize_ ? -kInfinity : kInfinity;
  }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool was_named() const { return named_.has_value(); }
  [[nodiscard]] bool maximizes() const { return maximize_; }

  // Such as "min val/loss". Save it with any scores: under another goal they mean nothing.
  [[nodiscard]] std::string goal() const { return (maximize_ ? "max " : "min ") + name_; }

 private:
  std::string scope_;
  std::optional<std::string> named_;
  std::string name_;
  bool maximize_;
};

}  // namespace dshost
