// Shows rank 0's progress on standard error.
#include <dshost/weights.h>
#include <fnmatch.h>

#include <algorithm>
#include <chrono>
#include <dshost/sdk/directory.hpp>
#include <dshost/sdk/plugin.hpp>
#include <map>
#include <sstream>

#include "best.hpp"
#include "console.hpp"
#include "peak.hpp"
#include "speed.hpp"

namespace dshost::progress {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr Seconds kRedrawInterval{0.1};
constexpr const char* kUsualMetrics = "train/*loss,lr";

std::vector<std::string> split_at_commas(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream >> std::ws, item, ',');) {
    item.erase(item.find_last_not_of(' ') + 1);
    if (!item.empty()) items.push_back(item);
  }
  return items;
}

// The count of tokens is shown as a rate, so no pattern brings it in.
bool matches(const std::string& pattern, const std::string& name) {
  if (pattern == name) return true;
  return name != kTokensMetric && fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool ranks_may_share_a_gpu(const Host& host) {
  try {
    return host.setting<bool>("cuda.share");
  } catch (const std::exception&) {
    return true;  // another accelerator, which does not tell
  }
}

// Of all ranks together.
std::optional<double> find_peak_tflops(const Host& host, const dsh_run& run) {
  auto each = host.option<std::optional<double>>("peak-tflops");
  if (!each && host.setting<std::optional<std::string>>("precision").value_or("fp32") != "fp32" &&
      (run.local_size == 1 || !ranks_may_share_a_gpu(host))) {
    each = peak_tflops_of(gpu_name(run.device));
  }
  return each ? std::optional(*each * run.world_size) : std::nullopt;
}

std::string metric_text(std::string_view name, double value) {
  return printable(name) + ' ' + compact(value);
}

std::string evaluation_name(int32_t split) {
  if (split == DSH_SPLIT_VAL) return "validation";
  return split == DSH_SPLIT_TEST ? "test" : "prediction";
}

// The one under way, counted from 1, or the one that has just ended.
std::string epoch_text(const dsh_progress& at) {
  return "epoch " + std::to_string(at.epoch + (at.epoch_step > 0 ? 1 : 0));
}

// `done` of `total` (0 if unknown) things, at `seconds_each` (0 if unknown).
Status status_of(std::string title, const std::string& unit, int64_t done, int64_t total,
                 double seconds_each) {
  Status status{.title = std::move(title), .count = unit + ' ' + std::to_string(done)};
  if (total <= 0) return status;
  status.count += '/' + std::to_string(total);
  status.fraction = static_cast<double>(done) / static_cast<double>(total);
  if (seconds_each > 0 && done <= total) {
    status.time_left = clock_time(seconds_each * static_cast<double>(total - done)) + " left";
  }
  return status;
}

class Progress : public Plugin {
 public:
  explicit Progress(Host host) : Plugin(host) {
    if (run().rank != 0) return;
    promise(DSH_PROMISE_NO_STEP_METRICS | DSH_PROMISE_LATE_CHECKS);
    on(DSH_EVENT_RUN_START, [this](const dsh_event&) { start(); });
    on(DSH_EVENT_STEP_END, [this](const dsh_event&) { end_step(); });
    on(DSH_EVENT_EVAL_START, [this](const dsh_event&) { evaluation_start_ = Clock::now(); });
    on(DSH_EVENT_EVAL_BATCH, [this](const dsh_event& event) { end_batch(event); });
    on(DSH_EVENT_EVAL_END,
       [this](const dsh_event&) { evaluating_ += Clock::now() - evaluation_start_; });
    on(DSH_EVENT_METRICS, [this](const dsh_event& row) { record(row); });
    on(DSH_EVENT_RUN_END, [this](const dsh_event& event) { summarize(event); });
    on(DSH_EVENT_FAILURE, [this](const dsh_event&) { console_.clear(); });
  }

 private:
  struct Milestone {
    Clock::time_point time;
    int64_t step;
  };

  void start() {
    const auto& weights = host().service<dsh_weights>(DSH_WEIGHTS);
    int64_t total = 0;
    int64_t trainable = 0;
    for (uint64_t i = 0; i < weights.count(&weights); ++i) {
      const dsh_weight& weight = *weights.describe(&weights, i);
      if ((weight.flags & DSH_WEIGHT_BUFFER) != 0) continue;
      total += weight.elements;
      if ((weight.flags & DSH_WEIGHT_FROZEN) == 0) trainable += weight.elements;
    }
    console_.print({grouped(total) + " parameters", grouped(trainable) + " trainable"});
    peak_tflops_ = find_peak_tflops(host(), run());
    run_start_ = Clock::now();
    // A terminal gets its bar at once; a log's first line can wait until it has a rate to tell.
    if (!console_.is_terminal()) last_shown_ = run_start_;
  }

  bool due(Clock::time_point now) {
    if (last_shown_ && now - *last_shown_ < interval_) return false;
    last_shown_ = now;
    return true;
  }

  void end_step() {
    const auto now = Clock::now();
    // Rates count from here: the first step pays for warming up.
    if (!first_step_) {
      first_step_ = {now, run().progress->step};
      evaluating_ = {};
    }
    if (due(now)) console_.show(training_status(now));
  }

  [[nodiscard]] Status training_status(Clock::time_point now) const {
    const dsh_progress& at = *run().progress;
    const auto steps = static_cast<double>(at.step - first_step_->step);
    const Seconds elapsed = now - first_step_->time;
    // The validations to come take time too, so they count in the time left but not in the rate.
    Status status = status_of(epoch_text(at), "step", at.step, at.planned_steps,
                              steps > 0 ? elapsed.count() / steps : 0);
    status.pace = speed_.tokens_text();
    if (status.pace.empty() && steps > 0) {
      status.pace = pace(steps / (elapsed - evaluating_).count(), "step");
    }
    status.arithmetic = speed_.arithmetic_text(peak_tflops_);
    for (const auto& pattern : chosen_) {
      for (const auto& [name, value] : latest_) {
        if (!matches(pattern, name)) continue;
        std::string text = metric_text(name, value);
        if (std::ranges::count(status.metrics, text) == 0)
          status.metrics.push_back(std::move(text));
      }
    }
    if (given_) status.essential_metrics = status.metrics.size();
    return status;
  }

  void end_batch(const dsh_event& event) {
    const auto now = Clock::now();
    if (event.batch == 0 || !due(now)) return;
    const bool sanity = (event.flags & DSH_FLAG_SANITY) != 0;
    const double each = Seconds(now - evaluation_start_).count() / static_cast<double>(event.batch);
    Status status = status_of(sanity ? "sanity check" : evaluation_name(event.split), "batch",
                              event.batch, event.batch_count, each);
    status.pace = pace(1 / each, "batch");
    console_.show(status);
  }

  void record(const dsh_event& row) {
    std::map<std::string, double> values;
    for (uint64_t i = 0; i < row.metric_count; ++i) {
      latest_[row.metric_names[i]] = values[row.metric_names[i]] = row.metric_values[i];
    }
    if (row.split == DSH_SPLIT_TRAIN) speed_.record(values, run().progress->samples);
    if (row.split == DSH_SPLIT_TRAIN || row.metric_count == 0) return;

    std::vector items{evaluation_name(row.split)};
    if (run().command == DSH_FIT) {
      items[0] += " at step " + std::to_string(run().progress->step);
      items.push_back(epoch_text(*run().progress));
    }
    for (uint64_t i = 0; i < row.metric_count; ++i) {
      const std::string_view name = row.metric_names[i];
      if (!name.starts_with("time/")) items.push_back(metric_text(name, row.metric_values[i]));
    }
    console_.print(items);
  }

  void summarize(const dsh_event& event) const {
    console_.clear();
    const bool finished = (event.flags & DSH_FLAG_SUSPENDED) == 0;
    if (run().command != DSH_FIT) {
      if (finished) console_.print({"results: " + printable(directory_name())});
      return;
    }
    if (finished && first_step_) point_out_unknown_metrics();
    const dsh_progress& at = *run().progress;

    std::vector<std::string> totals{
        (finished ? "finished at step " : "stopped at step ") + std::to_string(at.step),
        epoch_text(at), grouped(at.samples) + " samples",
        clock_time(Seconds(Clock::now() - run_start_).count()) + " elapsed"};
    std::vector<std::string> metrics;
    for (const auto& [name, value] : latest_) {
      if (name == "flops") {
        totals.push_back(with_si_prefix(value, "FLOP"));
      } else if (matches("train/*", name) || name.starts_with("val/") || is_chosen(name)) {
        metrics.push_back(metric_text(name, value));
      }
    }
    console_.print(totals);
    if (!metrics.empty()) console_.print(metrics);

    console_.print({"run directory: " + printable(directory_name())});
    if (const auto best = find_best(output_directory(host()))) describe(*best);
  }

  // As the user gave it, unless the directory has been moved since.
  [[nodiscard]] std::string directory_name() const {
    const std::filesystem::path held = output_directory(host());
    std::error_code gone;
    return equivalent(held, run().directory, gone) ? run().directory : canonical(held, gone);
  }

  void describe(const Best& best) const {
    console_.print({"best checkpoint: " + printable(best.path.string())});
    if (best.step == run().progress->step) return;  // its scores are those just shown
    std::vector<std::string> scores{"best at step " + std::to_string(best.step)};
    for (const auto& [name, value] : best.metrics) {
      if (name.starts_with("val/")) scores.push_back(metric_text(name, value));
    }
    if (scores.size() > 1) console_.print(scores);
  }

  // Only now is it certain that a name is wrong, rather than yet to be logged.
  void point_out_unknown_metrics() const {
    for (const auto& name : chosen_) {
      if (latest_.contains(name) || name.find_first_of("*?[") != std::string::npos) continue;
      std::string known;
      for (const auto& metric : latest_)
        known.append(known.empty() ? "" : ", ").append(metric.first);
      host().warn(
          printable("--progress.metrics: the run had no metric '" + name + "'; it had " + known));
    }
  }

  [[nodiscard]] bool is_chosen(const std::string& name) const {
    return std::ranges::any_of(chosen_,
                               [&](const auto& pattern) { return matches(pattern, name); });
  }

  Console console_;
  Seconds interval_ =
      console_.is_terminal() ? kRedrawInterval : Seconds(host().option<double>("every"));
  std::optional<std::string> given_ = host().option<std::optional<std::string>>("metrics");
  std::vector<std::string> chosen_ = split_at_commas(given_.value_or(kUsualMetrics));

  std::map<std::string, double> latest_;
  Speed speed_;
  std::optional<double> peak_tflops_;
  Clock::time_point run_start_;
  Clock::time_point evaluation_start_;
  std::optional<Clock::time_point> last_shown_;
  std::optional<Milestone> first_step_;
  Seconds evaluating_{};  // since the first step
};

}  // namespace
}  // namespace dshost::progress

DSHOST_PLUGIN(dshost::progress::Progress, {
  "name": "progress", "kind": "callback",
  "help": "A progress bar on a terminal, and timestamped lines in a log",
  "options": [
    {"name": "metrics", "type": "string",
     "help": "The metrics to show, as comma-separated patterns; by default train/*loss,lr"},
    {"name": "every", "type": "duration", "default": 10, "min": 0,
     "help": "Seconds between progress lines when stderr is not a terminal"},
    {"name": "peak-tflops", "type": "float", "min": 1e-9,
     "help": "One device's peak TFLOP/s, to show MFU; known for common GPUs in bf16 and fp16"}
  ]
});
