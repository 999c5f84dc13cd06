// libdshost-guest.so: one rank of a run, within a program that goes on afterwards. That program
// starts its other ranks itself. The library ships with the Python package, so this is no ABI.
#include <condition_variable>
#include <cstdlib>
#include <set>
#include <thread>

#include "host/base/error.hpp"
#include "host/base/held_folder.hpp"
#include "host/base/log.hpp"
#include "host/base/signals.hpp"
#include "host/config/request.hpp"
#include "host/launch/failure_record.hpp"
#include "host/launch/invocation.hpp"
#include "host/launch/rank.hpp"
#include "host/launch/starting_point.hpp"
#include "host/load/discovery.hpp"

namespace dshost::host {
namespace {

using nlohmann::json;

Plan plan_guest(const Request& request, const json& order) {
  const Machine machine = Machine::probe();
  const Placement given{.process_count = order.at("world size"),
                        .process = order.at("rank"),
                        .local_count = order.at("local size"),
                        .local_process = order.at("local rank"),
                        .host = order.at("address of rank 0"),
                        .restarts = order.at("restarts"),
                        .one_rank = true};
  const Plan draft = make_plan(request, machine, given);
  return make_plan(request, machine, discover_placement(draft, given));
}

// What a launcher does for the directory while its ranks work.
void watch(const std::stop_token& stop, RunDirectory& directory, const RankStatus& status,
           const StartingPoint& start, const Invocation& invocation) {
  constexpr std::chrono::milliseconds kLookInterval{200};
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  try {
    for (bool has_begun = false; !stop.stop_requested();) {
      never.wait_for(lock, stop, kLookInterval, [] { return false; });
      directory.watch(status);
      if (!status.began || std::exchange(has_begun, true)) continue;
      start.record();
      invocation.record_beginning();
    }
  } catch (const std::exception& error) {
    report(DSH_LOG_ERROR, error.what());
    EarlierHandlers::interrupt();
  }
}

// All that plugins point to. They outlive a run that fails, and then so must this.
struct Stay {
  Plan plan;
  RankPage page;
  std::optional<LoadedRank> rank;
};

struct FoldersToRelease {
  std::set<std::filesystem::path> paths;
  ~FoldersToRelease() { std::ranges::for_each(paths, release_folder); }
};

// A signal that came too late to stop one run stops the program's next.
int late_signal = 0;

void pass_on(int signal) {
  if (signal == SIGINT) return EarlierHandlers::interrupt();
  late_signal = signal;
}

int run_guest(const json& order, std::string& failure) {
  Installation& installation = Installation::of_this_program();
  installation = Installation::at(order.at("prefix").get<std::string>());
  installation.chosen_libtorch = order.at("torch").get<std::string>();
  const EarlierHandlers handlers;
  const StopSignals signals;
  handlers.watch_children_again();
  if (late_signal != 0) std::raise(std::exchange(late_signal, 0));

  const Request request = read_request(parse_command_line(order.at("arguments")));
  const Plan plan = plan_guest(request, order);
  for (const std::string& warning : plan.warnings) report(DSH_LOG_WARNING, warning);
  FoldersToRelease folders;
  RunDirectory directory(plan);
  Rendezvous rendezvous = open_rendezvous(plan, directory.logs(), read_agent(std::getenv));
  if (rendezvous.gate) rendezvous.gate->start_relaying();
  const StartingPoint start(plan, directory.path(), rendezvous.agents);

  std::unique_ptr<Stay> stay(new Stay{with_setting(plan, "resume", start.resume().text())});
  const RankStatus& status = stay->page.status;
  stay->rank.emplace(RankSetup{stay->plan, directory, rendezvous, signals.first(), 0, stay->page,
                               /*is_guest=*/true, order.at("is scratch")});
  Invocation invocation(request, plan, directory, order.at("script"));
  std::jthread watcher(watch, std::ref(directory), std::cref(status), std::cref(start),
                       std::cref(invocation));
  const int exit_status = stay->rank->run();
  watcher = {};  // which waits for it
  const RankEnd leader{.exit_status = exit_status,
                       .step = status.step,
                       .epoch = status.epoch,
                       .samples = status.samples,
                       .planned_steps = status.planned_steps};
  if (status.began) invocation.record_end(leader, signals.first());
  if (status.failed_at_ns == 0) {
    if (exit_status == 0) pass_on(signals.first());
    folders.paths = {directory.path(), directory.output()};
    return exit_status;
  }

  failure = name_held_folders(status.failure.data());
  record_failure({.rank = plan.topology.rank(0), .report = failure},
                 status.began ? &leader : nullptr, directory);
  std::ignore = stay.release();
  return exit_status;
}

}  // namespace
}  // namespace dshost::host

// `order` is JSON. It returns the exit status, and leaves a failure's message in `failure`.
extern "C" __attribute__((visibility("default"))) int dshost_guest_run(const char* order,
                                                                       char* failure, size_t size) {
  std::string message;
  int status = dshost::kExitFailed;
  try {
    status = dshost::host::run_guest(nlohmann::json::parse(order), message);
  } catch (const dshost::UsageError& error) {
    message = error.what();
    status = dshost::kExitUsage;
  } catch (const std::exception& error) {
    message = error.what();
  }
  failure[message.copy(failure, size - 1)] = '\0';
  return status;
}
