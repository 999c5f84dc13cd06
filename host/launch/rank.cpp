#include "host/launch/rank.hpp"

#include <cstdio>
#include <deque>

#include "host/base/error.hpp"
#include "host/load/host_table.hpp"
#include "host/load/library.hpp"

namespace dshost::host {
namespace {

using nlohmann::json;

// No destructor runs: threads of LibTorch and of plugins may still be using anything.
[[noreturn]] void end_process(RankPage& page, int status) {
  std::fflush(nullptr);
  page.returned = true;
  ::_exit(status);
}

dsh_rendezvous hand_over(Rendezvous& rendezvous, const Plan& plan, int rank) {
  if (rank != 0) rendezvous.listener.close();
  if (rendezvous.gate) rendezvous.gate->close_in_rank();
  return {.size = DSH_RENDEZVOUS_SIZE,
          .port = rendezvous.port,
          .host = rendezvous.host.c_str(),
          .serves = rendezvous.listener ? 1 : 0,
          .listen_fd = rendezvous.listener.release(),
          .single_node = rendezvous.is_loopback ? 1 : 0,
          .timeout_seconds = plan.timeout().count()};
}

Job describe_job(const RankSetup& setup) {
  const Plan& plan = setup.plan;
  const Names commands = run_commands();
  const int rank = plan.topology.rank(setup.index);
  return {
      .command = static_cast<int32_t>(std::ranges::find(commands, plan.command) - commands.begin()),
      .settings = json::parse(plan.settings.job_json()),
      .result_settings = json::parse(plan.settings.result_json()),
      .shared_settings = json::parse(plan.settings.shared_json()),
      .run_dir = setup.directory.path(),
      .output_dir = setup.directory.output(),
      .output_name = setup.directory.output_name(),
      .declared_files = plan.declared_files,
      .rank = rank,
      .world_size = plan.topology.world_size(),
      .local_rank = plan.topology.local_rank(setup.index),
      .local_size = plan.topology.local_size(),
      .rendezvous = hand_over(setup.rendezvous, plan, rank),
      .status = &setup.page.status,
      .stop_signal = &setup.stop_signal,
      .is_restart = plan.topology.placement.restarts > 0};
}

[[noreturn]] void load_and_run(const RankSetup& setup) {
  const Plan& plan = setup.plan;
  Job job = describe_job(setup);
  HostContext context(plan.settings,
                      Log(setup.directory.log_file(job.rank), job.rank, job.world_size));
  context.log.record(DSH_LOG_DEBUG, kOwnName,
                     plan.command + " as rank " + std::to_string(job.rank) + " of " +
                         std::to_string(job.world_size) + ", pid " + std::to_string(::getpid()));
  std::deque<HostTable> tables;
  job.host = &tables.emplace_back(context, kOwnName, "");
  job.services = &context.services;

  const auto load = [&](size_t index) {
    const Choice& choice = plan.plugins[index];
    const Manifest& manifest = choice.manifest();
    job.status->plugin = static_cast<int32_t>(index);
    job.plugins.push_back({.name = manifest.name,
                           .kind = name_of(manifest.kind),
                           .scope = choice.scope,
                           .manifest = json::parse(manifest.note.json),
                           .table = &load_plugin(*choice.file),
                           .host = &tables.emplace_back(context, manifest.name, choice.scope)});
    job.status->plugin = RankStatus::kNoPlugin;
  };
  // The accelerator decides which halves of LibTorch exist, before anything asks.
  load(0);
  auto* core = reinterpret_cast<CoreEntry*>(load_symbol(*plan.core, kCoreEntryName));
  for (size_t index = 1; index < plan.plugins.size(); ++index) load(index);
  end_process(setup.page, core(job));
}

}  // namespace

void run_rank(const RankSetup& setup) noexcept {
  try {
    load_and_run(setup);
  } catch (const UsageError& error) {
    setup.page.status.record_failure(error.what(), monotonic_ns());
    end_process(setup.page, kExitUsage);
  } catch (const std::exception& error) {
    setup.page.status.record_failure(error.what(), monotonic_ns());
    end_process(setup.page, kExitFailed);
  }
}

}  // namespace dshost::host
