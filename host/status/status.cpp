#include "host/status/status.hpp"

#include <dshost/sdk/run_layout.hpp>

#include "host/base/error.hpp"
#include "host/base/log.hpp"
#include "host/launch/run_lock.hpp"
#include "host/status/checkpoint_list.hpp"
#include "host/status/display.hpp"
#include "host/status/finding.hpp"
#include "host/status/plot.hpp"
#include "host/status/resuming.hpp"
#include "host/status/runs.hpp"
#include "host/status/slurm_job.hpp"
#include "host/status/status_text.hpp"

namespace dshost::host::status {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds kPatienceWithSqueue{3};

// A model with several losses has no plain train/loss.
std::string choose_curve(const Run& run) {
  if (run.metrics.contains("train/loss")) return "train/loss";
  for (const auto& [name, value] : run.metrics) {
    if (name.starts_with("train/") && name.find("loss") != std::string::npos) return name;
  }
  return "val/loss";
}

void warn_if_unknown(const Digest& digest, const std::string& metric) {
  if (digest.metrics.empty() || digest.metrics.contains(metric)) return;
  Names names;
  for (const auto& [name, each] : digest.metrics) names.push_back(name);
  report(DSH_LOG_WARNING, printable("--plot: the run has logged no metric " + quote(metric) +
                                    suggest(metric, names, "; it has " + some_of(names))));
}

json describe_checkpoints(const Run& run) {
  json list = json::array();
  for (const ListedCheckpoint& checkpoint : list_checkpoints(run.path)) {
    list.push_back({{"path", checkpoint.path.string()},
                    {"step", checkpoint.step},
                    {"saved_at", checkpoint.saved_at},
                    {"bytes", checkpoint.bytes},
                    {"is_best", checkpoint.is_best},
                    {"can_resume", checkpoint.can_resume},
                    {"fault", or_null(checkpoint.fault)}});
  }
  return list;
}

json describe_evaluations(const Run& run, const LifeProbe& probe) {
  std::vector<fs::path> paths;
  for (const std::string& command : run_commands()) {
    if (InputFile(run.path / command / kConfigFile).exists()) paths.push_back(run.path / command);
  }
  json list = json::array();
  for (const Run& evaluation : read_runs(paths, probe)) list.push_back(evaluation.describe());
  return list;
}

json describe_resuming(const Run& run, const json& report, const std::string& program) {
  if (!run.is_interrupted()) return nullptr;
  Resuming resuming = how_to_resume(run, program);
  if (run.state == State::kQueued) {
    resuming.notes.insert(resuming.notes.begin(),
                          "its job is in the queue again and will resume it, so use this only if "
                          "you cancel that job");
  }
  json from;
  for (const json& checkpoint : report["checkpoints"]) {
    if (checkpoint["can_resume"] == true) from = checkpoint["step"];
  }
  return {{"command", or_null(resuming.command)}, {"from_step", from}, {"notes", resuming.notes}};
}

json describe_job(const Run& run) {
  // A new start that has not yet accepted the directory has left no record of its job.
  if (run.state == State::kRunning && text_in(run.invocation, "holder") != run.liveness.holder) {
    return nullptr;
  }
  return ask_about_jobs(std::vector(1, member(run.invocation, "slurm")), kPatienceWithSqueue)
      .front();
}

json describe_run(const Run& run, const json& job, const Digest& digest, const LifeProbe& probe,
                  const std::string& program) {
  json report = run.describe();
  report["best"] = json::object();
  for (const auto& [name, metric] : digest.metrics) {
    if (!name.starts_with("time/")) report["metrics"].emplace(name, metric.latest.value);
    const auto point = run.best(name, digest);
    if (point) report["best"][name] = {{"step", point->step}, {"value", point->value}};
  }
  const auto& pulse = run.liveness.pulse;
  const bool is_stepping = run.state == State::kRunning && pulse && pulse->began;
  report["seconds_since_step"] = is_stepping ? json(pulse->seconds_since_step) : json();
  report["best_is_sampled"] = digest.is_sampled;
  report["started_at"] = or_null(number_in(run.invocation, "started_at"));
  report["ranks"] = or_null(count_in(run.invocation, "ranks"));
  report["checkpoints"] = describe_checkpoints(run);
  report["evaluations"] = describe_evaluations(run, probe);
  report["slurm"] = job;
  report["resume"] = describe_resuming(run, report, program);
  return report;
}

// From another node, a search shows life only through its trials.
std::string state_of_search(const fs::path& path, const std::vector<Run>& trials,
                            const LifeProbe& probe) {
  std::string status = text_in(InputFile(path / kSummaryFile).object().value_or(json()), "status");
  const std::optional<bool> sees_driver = probe.sees_search_driver(path);
  if (sees_driver == true) return name_of(State::kRunning);
  if (contains(state_names(), status)) return status;
  const bool is_busy = std::ranges::any_of(trials, [&](const Run& trial) {
    return trial.state == State::kRunning ||
           (!sees_driver.has_value() && trial.changed_at > unix_now() - RunLock::kPatience.count());
  });
  return name_of(is_busy ? State::kRunning : State::kDead);
}

std::string show_search(const fs::path& path, const LifeProbe& probe, bool as_json) {
  std::vector<Run> trials = read_runs(find_runs(path / kTrialsFolder), probe);
  mark_queued(trials);
  const std::string ranking = rank_trials(trials);
  const json search = InputFile(path / kSearchFile).object().value_or(json());
  json report{{"path", path.string()},
              {"command", "search"},
              {"state", state_of_search(path, trials, probe)},
              {"metric", or_null(text_in(search, "metric"))},
              {"mode", or_null(text_in(search, "mode"))},
              {"trials", json::array()}};
  for (const Run& trial : trials) report["trials"].push_back(trial.describe());
  return as_json ? json_text(report) : search_text(report, ranking);
}

}  // namespace

std::string show_status(const std::string& program, const CommandLine& line) {
  if (line.operands.size() != 1) {
    throw UsageError("write `dshost status RUN`, with one run directory; `dshost runs` lists them");
  }
  const LifeProbe probe(kSkew);
  const std::string& given = line.operands.front();
  if (is_search(given)) return show_search(require_folder(given), probe, line.has("json"));

  Run run = std::move(read_runs({require_run(given)}, probe).front());
  const json job = describe_job(run);
  if (run.is_interrupted() && is_queued(job)) run.state = State::kQueued;
  const std::string curve = line.has("plot") ? line.values("plot").back() : choose_curve(run);
  const Digest digest = digest_history(InputFile(run.path / kHistoryFile), curve);
  if (line.has("plot")) warn_if_unknown(digest, curve);
  const json report = describe_run(run, job, digest, probe, program);
  return line.has("json") ? json_text(report) : status_text(report, plot(curve, digest.curve));
}

}  // namespace dshost::host::status
