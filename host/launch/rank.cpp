#include "host/launch/rank.hpp"

#include <cstdio>

#include "host/base/error.hpp"
#include "host/load/job_plugin.hpp"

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
  const auto command = std::ranges::find(commands, plan.rerun_step ? "fit" : plan.command);
  const int rank = plan.topology.rank(setup.index);
  return {.command = static_cast<int32_t>(command - commands.begin()),
          .rerun_step = plan.rerun_step,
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
          .is_restart = plan.topology.placement.restarts > 0,
          .is_guest = setup.is_guest,
          .is_scratch = setup.is_scratch};
}

}  // namespace

LoadedRank::LoadedRank(const RankSetup& setup)
    : plan_(setup.plan),
      job_(describe_job(setup)),
      context_(plan_.settings,
               Log(setup.directory.log_file(job_.rank), job_.rank, job_.world_size)) {
  context_.log.record(DSH_LOG_DEBUG, kOwnName,
                      plan_.command + " as rank " + std::to_string(job_.rank) + " of " +
                          std::to_string(job_.world_size) + ", pid " + std::to_string(::getpid()));
  job_.host = &tables_.emplace_back(context_, kOwnName, "");
  job_.services = &context_.services;

  // The accelerator decides which halves of LibTorch exist, before anything asks.
  load(0);
  core_ = reinterpret_cast<CoreEntry*>(load_symbol(*plan_.core, kCoreEntryName));
  for (size_t index = 1; index < plan_.plugins.size(); ++index) load(index);
}

void LoadedRank::load(size_t index) {
  const Choice& choice = plan_.plugins[index];
  job_.status->plugin = static_cast<int32_t>(index);
  job_.plugins.push_back(load_job_plugin(choice));
  job_.plugins.back().host = &tables_.emplace_back(context_, choice.manifest().name, choice.scope);
  job_.status->plugin = RankStatus::kNoPlugin;
}

void run_rank(const RankSetup& setup) noexcept {
  try {
    if (setup.rendezvous.gate) setup.rendezvous.gate->close_in_rank();
    const LoadedRank rank(setup);
    end_process(setup.page, rank.run());
  } catch (const UsageError& error) {
    setup.page.status.record_failure(error.what(), monotonic_ns());
    end_process(setup.page, kExitUsage);
  } catch (const std::exception& error) {
    setup.page.status.record_failure(error.what(), monotonic_ns());
    end_process(setup.page, kExitFailed);
  }
}

}  // namespace dshost::host
