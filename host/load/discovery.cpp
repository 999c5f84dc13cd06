#include "host/load/discovery.hpp"

#include <dshost/cluster.h>

#include "host/base/error.hpp"
#include "host/load/early_instance.hpp"

namespace dshost::host {
namespace {

Placement checked(const dsh_placement& given) {
  Placement placement{.job_id = given.job_id == nullptr ? "" : given.job_id,
                      .cores = std::max(given.cores, 0),
                      .gpus = std::max(given.gpus, 0),
                      .restarts = given.restarted < 0 ? 1 : given.restarted,
                      .is_task = given.is_task != 0,
                      .restarts_all = given.restarts_all != 0};
  if (given.process_count == 0 || given.process_count == 1) return placement;
  placement.process_count = given.process_count;
  placement.process = given.process;
  placement.local_count = std::max(given.local_count, 1);
  placement.local_process = given.local_process;
  placement.one_rank = given.one_rank != 0;
  placement.port = given.port;
  placement.host = given.host == nullptr ? "" : given.host;

  const auto is_index = [](int index, int count) { return index >= 0 && index < count; };
  if (!is_index(placement.process, placement.process_count) ||
      !is_index(placement.local_process, placement.local_count) ||
      placement.local_count > placement.process_count || placement.process_count > kMostProcesses) {
    throw UsageError("it reports process " + std::to_string(given.process) + " of " +
                     std::to_string(given.process_count) + ", and " +
                     std::to_string(given.local_process) + " of " +
                     std::to_string(given.local_count) + " on this node, which is impossible");
  }
  if (placement.host.empty() || placement.port < 1 || placement.port > kLastPort) {
    throw UsageError("it reports several processes, but no host and port where they can meet");
  }
  return placement;
}

std::optional<Placement> ask(const Choice& choice, const HostContext& context, bool is_placed) {
  const EarlyInstance plugin(choice, context);
  const auto* cluster = plugin.find<dsh_cluster>(DSH_CLUSTER);
  const bool can_discover = cluster != nullptr && DSH_HAS(dsh_cluster, cluster, discover);
  if (!can_discover) {
    throw UsageError("its manifest says \"cluster\", but it does not offer " DSH_CLUSTER);
  }
  dsh_placement given{.size = DSH_PLACEMENT_SIZE, .is_placed = is_placed ? 1 : 0};
  plugin.check(cluster->discover(plugin.self(), &given));
  Placement placement = checked(given);
  if (given.process_count == 0 && placement.job_id.empty()) return std::nullopt;
  return placement;
}

Placement within_job(Placement placement, const Placement& job) {
  if (!job.job_id.empty()) placement.job_id = job.job_id;
  placement.restarts += job.restarts;
  placement.restarts_all = job.restarts_all;
  return placement;
}

}  // namespace

Placement discover_placement(const Plan& plan, const std::optional<Placement>& known) {
  const HostContext context(plan.settings, Log());
  for (const Choice& choice : plan.plugins) {
    if (!choice.manifest().cluster) continue;
    const std::string source = "plugin " + quote(choice.manifest().name) + ": ";
    try {
      if (const auto answer = ask(choice, context, known.has_value())) {
        return known ? within_job(*known, *answer) : *answer;
      }
    } catch (const UsageError& error) {
      throw UsageError(source + error.what());
    } catch (const std::exception& error) {
      throw std::runtime_error(source + error.what());
    }
  }
  return known.value_or(Placement{});
}

}  // namespace dshost::host
