#include "host/launcher.hpp"

#include <cstdlib>

#include "core/store/durable_file.hpp"
#include "core/store/run_files.hpp"
#include "host/discovery.hpp"
#include "host/earlier_run.hpp"
#include "host/held_folder.hpp"
#include "host/log.hpp"
#include "host/nodes.hpp"
#include "host/restart.hpp"
#include "host/stand_in.hpp"
#include "host/supervisor.hpp"

namespace dshost::host {
namespace {

// OpenMP and MKL read these once, as they load.
void export_thread_count(const Plan& plan) {
  for (const char* variable : {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}) {
    ::setenv(variable, plan.settings.text("threads").c_str(), /*overwrite=*/1);
  }
}

// The first plan makes every refusal that it can before a cluster plugin's code runs.
Plan plan_with_placement(const Request& request) {
  const Machine machine = Machine::probe();
  const std::optional<Placement> known = read_placement(request.line, std::getenv);
  Plan plan = make_plan(request, machine, known);
  export_thread_count(plan);
  // Nodes that were started by hand may belong to different jobs of a scheduler.
  if (request.line.has("nodes")) return plan;
  plan = make_plan(request, machine, discover_placement(plan, known));
  export_thread_count(plan);
  return plan;
}

// Rank 0, if it is ours and has accepted the directory.
const RankEnd* leader_that_began(const std::vector<RankEnd>& ends) {
  const auto leader = std::ranges::find(ends, 0, &RankEnd::rank);
  return leader != ends.end() && leader->began ? &*leader : nullptr;
}

void write_summary(const Failure& failure, const RankEnd& leader, const RunDirectory& directory) {
  const nlohmann::json summary{{"status", "failed"},
                               {"step", leader.step},
                               {"epoch", leader.epoch},
                               {"samples", leader.samples},
                               {"error", name_held_folders(failure.report)}};
  store::replace_file(directory.output() / kSummaryFile,
                      summary.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
}

void publish(const Failure& failure, const RankEnd* leader, const RunDirectory& directory) {
  report(DSH_LOG_ERROR, failure.report);
  try {
    if (leader != nullptr) write_summary(failure, *leader, directory);
    Log(directory.log_file(failure.rank), failure.rank, 1)
        .record(DSH_LOG_ERROR, kOwnName, failure.report);
  } catch (const std::exception& error) {
    // A full disk may be the very cause, and must not replace it.
    report(DSH_LOG_WARNING, std::string("could not record the failure: ") + error.what());
  }
}

int run_with_restarts(Plan& plan, RunDirectory& directory, Rendezvous rendezvous,
                      const StopSignals& signals, const std::function<void()>& on_work) {
  const int64_t allowed = std::get<int64_t>(plan.settings["max-restarts"]);
  Bulletin bulletin(directory.logs(), plan.topology);
  bool has_begun = false;
  for (int64_t restarts = 0;; ++restarts) {
    const std::vector<RankEnd> ends =
        supervise_ranks(plan, directory, std::exchange(rendezvous, {}), signals, bulletin, on_work);
    const RankEnd* leader = leader_that_began(ends);
    has_begun |= leader != nullptr;
    const std::optional<Failure> failure =
        signals.must_quit() ? find_root_cause(ends) : bulletin.conclude(ends);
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
    resume_from_newest(plan, directory);
    rendezvous = open_rendezvous(plan, directory.logs());
  }
}

}  // namespace

int launch(const std::string& program, const Request& request, const StopSignals& signals,
           const std::function<void(Plan&)>& amend) {
  const bool has_stand_in = is_started_by_mpirun(std::getenv);
  if (has_stand_in) leave_stand_in();
  Plan plan = plan_with_placement(request);
  if (const auto agent = read_agent(std::getenv)) plan.agents = {*agent};
  const EarlierRun earlier(request, plan);
  Names warnings;
  const std::optional<Request> resumed = earlier.resume(request, warnings);
  if (resumed) {
    Names agents = plan.agents;
    plan = make_plan(*resumed, Machine::probe(), plan.topology.placement);
    plan.agents = std::move(agents);
    std::ranges::copy(warnings, std::back_inserter(plan.warnings));
  }
  if (amend) amend(plan);
  for (const std::string& warning : plan.warnings) report(DSH_LOG_WARNING, warning);
  // The lock comes first: a second start of a running job should hear of that, not of its port.
  RunDirectory directory(plan);
  plan.settings.set("run-dir", directory.name().string());
  earlier.leave_trace(directory.path());
  Rendezvous rendezvous;
  try {
    rendezvous = open_rendezvous(plan, directory.logs());
  } catch (const std::exception&) {
    directory.discard_if_unused();
    throw;
  }
  resume_after_requeue(plan, directory);

  const int status = run_with_restarts(plan, directory, std::move(rendezvous), signals, [&] {
    if (has_stand_in) outlive_stand_in();
  });
  if (status == kExitUsage) directory.discard_if_unused();
  if (status == kExitSuspended && plan.topology.placement.process == 0) {
    plan.settings.set("run-dir", directory.name().string());  // it may have been moved
    report(DSH_LOG_INFO, "stopped; to resume, run:\n  " +
                             resume_command(program, resumed.value_or(request), plan));
  }
  return status;
}

}  // namespace dshost::host
