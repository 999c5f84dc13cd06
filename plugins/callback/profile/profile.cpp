// Adds up the loop's spans, and keeps a window of them as a trace.
#include <algorithm>
#include <chrono>
#include <dshost/sdk/directory.hpp>
#include <dshost/sdk/plugin.hpp>
#include <fstream>
#include <numeric>

#include "report.hpp"

namespace dshost::profile {
namespace {

using Clock = std::chrono::steady_clock;

// getrusage would also count whatever program this process was before its exec.
double peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  double kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:") status >> kibibytes;
  }
  return kibibytes * 1024;
}

class Profile : public Plugin {
 public:
  explicit Profile(Host host) : Plugin(host) {
    on(DSH_EVENT_RUN_START, [this](const dsh_event&) { start(); });
    on(DSH_EVENT_SPAN, [this](const dsh_event& span) { record(span); });
    on(DSH_EVENT_RUN_END, [this](const dsh_event&) { end(); });
    on(DSH_EVENT_FAILURE, [this](const dsh_event&) {
      if (start_) write_files();
    });
  }

 private:
  void start() {
    start_ = Clock::now();
    first_step_ = run().progress->step;
    if (!trace_start_) trace_start_ = first_step_;
  }

  void record(const dsh_event& event) {
    const auto phase =
        static_cast<size_t>(std::ranges::find(kPhases, event.text) - kPhases.begin());
    if (!start_ || phase >= kOther) return;
    totals_.seconds[phase] += static_cast<double>(event.end_ns - event.start_ns) / 1e9;

    // Validations and saves belong to the step before them, and the rest to the one under way.
    const int64_t done = run().progress->step;
    const bool follows = kPhases[phase] == "validation" || kPhases[phase] == "checkpoint";
    const int64_t step = follows ? done : done + 1;
    if (trace_steps_ == 0 || done < *trace_start_ || step - *trace_start_ > trace_steps_) return;
    if (trace_.spans.size() < max_events_) {
      trace_.spans.push_back({phase, step, event.start_ns, event.end_ns});
    } else {
      ++trace_.dropped;
    }
  }

  void end() {
    write_files();
    for (const auto& line : table(gather(), steps())) host().info(line);
    if (trace_.dropped > 0) {
      host().warn("the trace lacks its last " + std::to_string(trace_.dropped) +
                  " events: raise --profile.max-events or lower --profile.trace-steps");
    }
    host().info("details: " + folder().string());
  }

  void write_files() {
    const std::chrono::duration<double> elapsed = Clock::now() - *start_;
    auto& seconds = totals_.seconds;
    const double covered = std::reduce(seconds.begin(), seconds.begin() + kOther);
    seconds[kOther] = std::max(0.0, elapsed.count() - covered);
    totals_.peak_bytes = peak_resident_bytes();

    const int32_t rank = run().rank;
    const std::string name = "rank-" + std::to_string(rank);
    std::filesystem::create_directories(folder());
    write_totals(folder() / (name + ".json"), rank, totals_, steps());
    if (trace_steps_ > 0) write_trace(folder() / (name + ".trace.json"), rank, trace_);
  }

  // Each rank fills only its own row, so the sum over ranks holds them all.
  [[nodiscard]] std::vector<Totals> gather() const {
    constexpr ptrdiff_t kWidth = kPhases.size() + 1;
    std::vector<double> values(kWidth * run().world_size);
    const auto own = values.begin() + kWidth * run().rank;
    *own = totals_.peak_bytes;
    std::ranges::copy(totals_.seconds, own + 1);
    host().check(run().sum_over_ranks(&run(), values.data(), values.size()));

    std::vector<Totals> ranks;
    for (auto row = values.begin(); row != values.end(); row += kWidth) {
      Totals& rank = ranks.emplace_back(Totals{.peak_bytes = *row});
      std::copy(row + 1, row + kWidth, rank.seconds.begin());
    }
    return ranks;
  }

  [[nodiscard]] int64_t steps() const { return run().progress->step - first_step_; }

  [[nodiscard]] std::filesystem::path folder() const {
    return dshost::output_directory(host()) / "profile";
  }

  std::optional<int64_t> trace_start_ = host().option<std::optional<int64_t>>("trace-start");
  int64_t trace_steps_ = host().option<int64_t>("trace-steps");
  size_t max_events_ = host().option<size_t>("max-events");

  std::optional<Clock::time_point> start_;
  int64_t first_step_ = 0;
  Totals totals_;
  Trace trace_;
};

}  // namespace
}  // namespace dshost::profile

DSHOST_PLUGIN(dshost::profile::Profile, {
  "name": "profile", "kind": "callback",
  "help": "Tells where the time goes, and writes a trace that Perfetto opens",
  "options": [
    {"name": "trace-start", "type": "int", "min": 0,
     "help": "Begin the trace once this many steps are done; by default at once"},
    {"name": "trace-steps", "type": "int", "default": 1000, "min": 0,
     "help": "How many steps the trace covers; 0 writes no trace"},
    {"name": "max-events", "type": "int", "default": 100000, "min": 1, "max": 10000000,
     "help": "The most events that one rank's trace may hold; later ones are left out"}
  ]
});
