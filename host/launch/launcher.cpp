#include "host/launch/launcher.hpp"

#include <cstdlib>

#include "host/base/log.hpp"
#include "host/base/process.hpp"
#include "host/launch/failure_record.hpp"
#include "host/launch/invocation.hpp"
#include "host/launch/starting_point.hpp"
#include "host/launch/supervisor.hpp"
#include "host/load/discovery.hpp"
#include "host/load/environment.hpp"
#include "host/plan/earlier_run.hpp"
#include "host/plan/placement.hpp"
#include "host/plan/plan_text.hpp"

namespace dshost::host {
namespace {

// OpenMP and MKL read these once, as they load.
void export_thread_count(const Plan& plan) {
  for (const char* variable : {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}) {
    ::setenv(variable, plan.settings.text("threads").c_str(), /*overwrite=*/1);
  }
}

struct Preparation {
  EarlierRun earlier;
  Plan plan;
};

Preparation prepare(const Request& request, bool has_agent) {
  const Machine machine = Machine::probe();
  const std::optional<Placement> known = read_placement(request.line, std::getenv);
  // The draft makes every refusal that it can before a cluster plugin's code runs.
  const Plan draft = make_plan(request, machine, known);
  export_thread_count(draft);
  // Nodes that were started by hand may belong to different jobs of a scheduler.
  const Placement placement = request.line.has("nodes") ? *known : discover_placement(draft, known);
  const EarlierRun earlier(request, draft, placement, has_agent);
  return {earlier,
          make_plan(earlier.request(), machine, placement, job_directory(draft, placement))};
}

// Rank 0, if it is ours and has accepted the directory.
const RankEnd* leader_that_began(const std::vector<RankEnd>& ends) {
  const auto leader = std::ranges::find(ends, 0, &RankEnd::rank);
  return leader != ends.end() && leader->began ? &*leader : nullptr;
}

void publish(const Failure& failure, const RankEnd* leader, const RunDirectory& directory) {
  report(DSH_LOG_ERROR, failure.report);
  record_failure(failure, leader, directory);
}

int run_with_restarts(const Request& request, const Plan& plan, RunDirectory& directory,
                      Rendezvous rendezvous, const StopSignals& signals,
                      const std::function<void()>& on_work) {
  const int64_t allowed = std::get<int64_t>(plan.settings["max-restarts"]);
  StartingPoint start(plan, directory.path(), rendezvous.agents);
  FailureNotes notes(directory.logs(), plan.topology);
  Invocation invocation(request, plan, directory);
  const auto on_beginning = [&] {
    start.record();
    invocation.record_beginning();
  };
  const Milestones milestones{.on_beginning = on_beginning, .on_work = on_work};
  bool has_begun = false;
  for (int64_t restarts = 0;; ++restarts) {
    const Plan attempt = with_setting(plan, "resume", start.resume().text());
    const std::vector<RankEnd> ends = supervise_ranks(
        attempt, directory, std::exchange(rendezvous, {}), signals, notes, milestones);
    const RankEnd* leader = leader_that_began(ends);
    has_begun |= leader != nullptr;
    if (leader != nullptr) invocation.record_end(*leader, signals.first());
    const std::optional<Failure> failure =
        signals.must_quit() ? find_root_cause(ends) : notes.conclude(ends);
    if (!failure) return std::ranges::max(ends, {}, &RankEnd::exit_status).exit_status;
    if (signals.must_quit()) {
      publish({.rank = ends.front().rank, .report = "quit by a second Ctrl-C, without saving"},
              leader, directory);
      return kExitInterrupted;
    }
    publish(*failure, leader, directory);
    if (failure->exit_status != kExitFailed || !has_begun || restarts == allowed ||
        plan.topology.placement.process_count > 1 || signals.first() != 0) {
      return failure->exit_status;
    }
    report(DSH_LOG_WARNING, "starting the ranks again (restart " + std::to_string(restarts + 1) +
                                " of " + std::to_string(allowed) + ")");
    start.move_to_newest();
    rendezvous = open_rendezvous(plan, directory.logs(), std::nullopt);
  }
}

}  // namespace

int launch(const std::string& program, const Request& request, const StopSignals& signals,
           const std::function<void(Plan&)>& amend) {
  const bool has_stand_in = is_started_by_mpirun(std::getenv);
  if (has_stand_in) leave_stand_in();
  const std::optional<std::string> agent = read_agent(std::getenv);
  auto [earlier, plan] = prepare(request, agent.has_value());
  export_thread_count(plan);
  enter_environment(plan);
  if (amend) amend(plan);
  for (const std::string& warning : plan.warnings) report(DSH_LOG_WARNING, warning);
  for (const std::string& warning : earlier.warnings()) report(DSH_LOG_WARNING, warning);

  // The lock comes first: a second start of a running job should hear of that, not of its port.
  RunDirectory directory(plan);
  earlier.leave_trace(directory.path());
  Rendezvous rendezvous;
  try {
    rendezvous = open_rendezvous(plan, directory.logs(), agent);
  } catch (const std::exception&) {
    directory.discard_if_unused();
    throw;
  }

  const auto on_work = [&] {
    if (has_stand_in) outlive_stand_in();
  };
  const int status = run_with_restarts(request, with_setting(plan, "run-dir", directory.name()),
                                       directory, std::move(rendezvous), signals, on_work);
  if (status == kExitUsage) directory.discard_if_unused();
  if (status == kExitSuspended && plan.topology.placement.process == 0) {
    // The directory may have been moved meanwhile.
    const Plan stopped = with_setting(plan, "run-dir", directory.name());
    report(DSH_LOG_INFO,
           "stopped; to resume, run:\n  " + resume_command(program, earlier.request(), stopped));
  }
  return status;
}

}  // namespace dshost::host
