#include "host/status/run.hpp"

#include <atomic>
#include <dshost/sdk/run_layout.hpp>
#include <future>

#include "host/base/host_files.hpp"
#include "host/config/command_line.hpp"
#include "host/plan/monitors.hpp"
#include "host/status/checkpoint_list.hpp"
#include "host/status/display.hpp"
#include "host/status/finding.hpp"
#include "host/status/slurm_job.hpp"

namespace dshost::host::status {
namespace {

namespace fs = std::filesystem;

// On a network file system the time goes into waiting, so this need not follow the cores.
constexpr size_t kThreads = 8;
constexpr int64_t kLogEnd = 1 << 14;
constexpr std::chrono::milliseconds kPatienceInTables{700};

void for_each_index(size_t count, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next = 0;
  const auto take_turns = [&] {
    for (size_t index = next++; index < count; index = next++) work(index);
  };
  std::vector<std::future<void>> others;
  // The default policy lets a login node's limit on threads slow the work without failing it.
  while (others.size() + 1 < std::min(count, kThreads)) others.push_back(std::async(take_turns));
  take_turns();
  for (auto& other : others) other.get();
}

json read_record(Run& run, const fs::path& name) {
  const InputFile file(run.path / name);
  if (file.size() > 0) run.changed_at = std::max(run.changed_at.value_or(0), file.changed_at());
  std::optional<json> record = file.object();
  if (!record) run.damaged_files.push_back(name);
  return std::move(record).value_or(json::object());
}

std::string end_of_log(const Run& run) {
  return InputFile(run.path / kLogsFolder / "rank-0.log").last_lines(kLogEnd);
}

std::string last_error_in(std::string_view log) {
  constexpr std::string_view kMark = " error dshost: ";
  const size_t mark = log.rfind(kMark);
  if (mark == log.npos) return "";
  return std::string(split_lines(log.substr(mark + kMark.size())).front());
}

std::string find_command(const Run& run) {
  std::string recorded = text_in(run.invocation, "command");
  if (contains(run_commands(), recorded)) return recorded;
  std::error_code absent;
  if (!fs::exists(run.path / ".evaluation", absent)) return "fit";
  std::string folder = fs::canonical(run.path, absent).filename();
  return text_in(run.config, "run-dir") == ".." && contains(run_commands(), folder) ? folder : "";
}

std::string explain_finish(const Run& run) {
  if (text_in(run.trial, "state") == "pruned") return "the search pruned it";
  if (member(run.summary, "stopped_early") == true) return "a callback ended it early";
  return run.command == "fit" ? "it trained to its last step" : "it went through all its data";
}

std::string explain_stop(const Run& run) {
  // SLURM ends a job that has requeued itself, so a signal may have come after the cause.
  if (stopped_for_time_limit(end_of_log(run))) return "the SLURM job's time limit was near";
  std::string recorded = text_in(run.invocation, "stopped_because");
  if (!recorded.empty()) return recorded;
  return run.invocation.empty() ? "it was asked to save and stop"
                                : "a plugin or another node asked it to stop";
}

std::string explain_running(const Run& run) {
  const auto& [life, holder, pulse, renewed_at, text] = run.liveness;
  if (life == Life::kPaused) return holder + " is paused, by Ctrl-Z or SIGSTOP";
  if (!pulse) return holder + " is running it";
  return holder + " is " + pulse->activity;
}

std::string explain_death(const Run& run) {
  const std::string& holder = run.liveness.holder;
  if (run.liveness.life == Life::kSilent) {
    return holder + " has been silent for " + duration(unix_now() - run.liveness.renewed_at) +
           ": it was killed, or its node is down";
  }
  if (run.liveness.life == Life::kGone) {
    return holder + " was killed before it could save, as by SIGKILL or for lack of memory";
  }
  return "no process is running it, and the last one ended without writing summary.json";
}

std::pair<State, std::string> judge(const Run& run) {
  if (run.liveness.is_held()) return {State::kRunning, explain_running(run)};
  const std::string status = text_in(run.summary, "status");
  if (status == "finished") return {State::kFinished, explain_finish(run)};
  if (status == "stopped") return {State::kStopped, explain_stop(run)};
  if (status == "failed") return {State::kFailed, text_in(run.summary, "error")};
  if (!run.summary.empty() || contains(run.damaged_files, kSummaryFile)) {
    return {State::kUnknown, "its summary.json is damaged or cannot be read"};
  }
  if (run.config.empty() && run.liveness.life == Life::kReleased) {
    std::string error = text_in(run.trial, "error");
    if (error.empty()) error = last_error_in(end_of_log(run));
    if (!error.empty()) return {State::kFailed, "it could not start: " + error};
    if (text_in(run.trial, "state") == "waiting")
      return {State::kStopped, "the search has not started it yet"};
  }
  return {State::kDead, explain_death(run)};
}

void read_progress(Run& run) {
  // While a run starts again, the summary is still that of its last end.
  const bool has_ended = run.state != State::kRunning;
  run.step = count_in(run.summary, "step");
  run.epoch = count_in(run.summary, "epoch");
  run.metrics = metrics_in(member(run.summary, "metrics"));
  if (has_ended) run.samples_per_second = number_in(run.summary, "samples_per_second");
  run.planned_steps = count_in(run.invocation, "planned_steps");

  if (!run.summary.contains("metrics")) {
    const InputFile history(run.path / kHistoryFile);
    if (std::optional<Row> row = read_latest(history)) {
      run.changed_at = std::max(run.changed_at.value_or(0), history.changed_at());
      run.metrics = std::move(row->metrics);
      if (!run.step) std::tie(run.step, run.epoch) = std::pair(row->step, row->epoch);
    }
    // The last validation may lie further back than was read.
    for (ListedCheckpoint& newest : list_checkpoints(run.path, 1)) {
      run.metrics.merge(newest.metrics);
      run.step = std::max(run.step.value_or(0), newest.step);
    }
    if (const auto rate = run.metrics.find("time/samples_per_second"); rate != run.metrics.end()) {
      run.samples_per_second = rate->second;
    }
    std::erase_if(run.metrics, [](const auto& each) { return each.first.starts_with("time/"); });
  }

  if (const auto& pulse = run.liveness.pulse; pulse && pulse->began && run.summary.empty()) {
    if (pulse->step >= run.step)
      std::tie(run.step, run.epoch) = std::pair(pulse->step, pulse->epoch);
    run.planned_steps = pulse->planned_steps;
    if (pulse->steps_per_second > 0) {
      run.steps_per_second = pulse->steps_per_second;
      run.samples_per_second = pulse->samples_per_second;
    }
  }
  if (!run.planned_steps && !count_in(run.config, "max-epochs")) {
    run.planned_steps = count_in(run.config, "max-steps");
  }
  if (run.planned_steps == 0 || run.command != "fit") run.planned_steps.reset();
  if (run.liveness.life != Life::kReleased) run.changed_at = run.liveness.renewed_at;
}

void add_test_metrics(Run& run) {
  const json summary = InputFile(run.path / "test" / kSummaryFile).object().value_or(json());
  if (text_in(summary, "status") != "finished") return;
  run.metrics.merge(metrics_in(member(summary, "metrics")));
}

Run read_run(const fs::path& path, Liveness liveness) {
  Run run{.path = path, .liveness = std::move(liveness)};
  run.summary = read_record(run, kSummaryFile);
  run.config = read_record(run, kConfigFile);
  run.invocation = read_record(run, fs::path(kLogsFolder) / kInvocationFile);
  run.trial = InputFile(path / kTrialFile).object().value_or(json::object());
  if (!run.trial.empty()) {
    run.search = InputFile(path / ".." / ".." / kSearchFile).object().value_or(json::object());
  }
  run.command = find_command(run);
  std::tie(run.state, run.reason) = judge(run);
  read_progress(run);
  add_test_metrics(run);
  return run;
}

// "min", "max", or empty.
std::string better_side(const Run& run, const std::string& metric) {
  if (text_in(run.search, "metric") == metric) return text_in(run.search, "mode");
  for (const auto& [name, value] : run.config.items()) {
    if (!name.ends_with(".monitor") || value != metric) continue;
    return text_in(run.config, name.substr(0, name.rfind('.')) + ".mode");
  }
  // Without the name of its split and of its validation set.
  return usual_mode(metric.substr(metric.rfind('/') + 1)).value_or("");
}

}  // namespace

std::string Run::model() const {
  std::string name = text_in(member(invocation, "script"), "module");
  if (name.empty()) name = text_in(config, "model");
  return name.substr(name.rfind('/') + 1);
}

std::optional<double> Run::seconds_left() const {
  if (liveness.life != Life::kAlive || !steps_per_second || !step || !planned_steps) {
    return std::nullopt;
  }
  return static_cast<double>(std::max<int64_t>(0, *planned_steps - *step)) / *steps_per_second;
}

json Run::settings() const {
  json all = config;
  all.erase("run-dir");
  for (const json* more :
       {&member(member(invocation, "script"), "settings"), &member(trial, "params")}) {
    if (!more->is_object()) continue;
    for (const auto& [name, value] : more->items()) all.emplace(name, value);
  }
  return all;
}

std::optional<Point> Run::best(const std::string& metric, const Digest& digest) const {
  const auto found = digest.metrics.find(metric);
  if (found == digest.metrics.end() || command != "fit") return std::nullopt;
  const std::string side = better_side(*this, metric);
  if (side == "min") return found->second.lowest;
  return side == "max" ? found->second.highest : std::nullopt;
}

json Run::describe() const {
  return {{"path", path.string()},
          {"command", or_null(command)},
          {"model", or_null(model())},
          {"state", name_of(state)},
          {"reason", reason},
          {"step", or_null(step)},
          {"epoch", or_null(epoch)},
          {"planned_steps", or_null(planned_steps)},
          {"steps_per_second", or_null(steps_per_second)},
          {"samples_per_second", or_null(samples_per_second)},
          {"seconds_left", or_null(seconds_left())},
          {"changed_at", or_null(changed_at)},
          {"metrics", metrics},
          {"trial", trial.empty() ? json() : trial},
          {"damaged_files", damaged_files}};
}

std::vector<Run> read_runs(const std::vector<fs::path>& paths, const LifeProbe& probe) {
  std::vector<Liveness> glances(paths.size());
  for_each_index(paths.size(), [&](size_t index) { glances[index] = probe.glance(paths[index]); });
  probe.settle(paths, glances);

  // The lock is read first, since a run writes its summary before it lets go.
  std::vector<Run> runs(paths.size());
  for_each_index(paths.size(), [&](size_t index) {
    runs[index] = read_run(paths[index], glances[index]);
    if (runs[index].state != State::kDead) return;
    // A run that has started meanwhile has removed its summary.
    Liveness now = probe.glance(paths[index]);
    if (now.text != glances[index].text) runs[index] = read_run(paths[index], std::move(now));
  });
  return runs;
}

void mark_queued(std::vector<Run>& runs) {
  std::vector<json> recorded;
  recorded.reserve(runs.size());
  for (const Run& run : runs) {
    recorded.push_back(run.is_interrupted() ? member(run.invocation, "slurm") : json());
  }
  const std::vector<json> jobs = ask_about_jobs(recorded, kPatienceInTables);
  for (size_t index = 0; index < runs.size(); ++index) {
    if (is_queued(jobs[index])) runs[index].state = State::kQueued;
  }
}

}  // namespace dshost::host::status
