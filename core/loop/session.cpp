#include "core/loop/session.hpp"

#include <ATen/Parallel.h>
#include <dshost/pretrained.h>

#include "core/model/weight_files.hpp"
#include "core/resume/same_command.hpp"
#include "core/run/generators.hpp"

namespace dshost {

Session::Session(const Job& job, Config config) : job(job), config(std::move(config)) {}

void Session::create_plugins() {
  open_device();
  events.enter(Activity::kStarting);
  seed_generators(device.get(), derive_seed(config.seed, SeedUse::kRootUnit));
  while (const Instance* instance = plugins.create_next()) events.subscribe(*instance);
  events.subscribe(device.accelerator().instance());
  media_router_.connect(plugins);
}

void Session::build_model(bool saved_weights_follow) {
  weights.build(plugins, config.seed);
  saved.withdraw();
  load_pretrained_weights(ranks, events, weights, saved_weights_follow);
  events.enter(Activity::kRestoring);
}

int Session::run() {
  create_plugins();
  const int status = run_command();
  // Rank 0 holds the store, and must not go while another rank may still need it.
  ranks.barrier();
  plugins.destroy_all();
  return status;
}

int Session::run_command() {
  if (config.output && (config.model.trains || config.model.is_routine)) {
    throw UsageError(
        config.model.trains
            ? "--output is for predict, test and validate; training writes to --run-dir"
            : "--output is not for Python models; what their predict_step returns "
              "goes to the run directory");
  }
  if (!config.model.trains) return evaluate(*this);
  if (job.rerun_step) return rerun(*this);
  return config.model.is_routine ? fit_routine(*this) : fit(*this);
}

void Session::open_device() {
  const Instance& plugin = *plugins.create_next();
  if (config.threads) at::set_num_threads(*config.threads);
  device.open(plugin);
  const Interface<dsh_accelerator>& accelerator = device.accelerator();
  const char* name = accelerator.ask(&dsh_accelerator::device);
  run_service_.set_device(name);
  ranks.host().debug(std::string("on ") + name + ": " + device.kernels());
  if (accelerator->synchronize != nullptr) {
    events.set_device_wait([accelerator] { accelerator.call(&dsh_accelerator::synchronize); });
  }
  if (ranks.size() == 1) return;

  events.enter(Activity::kConnecting);
  const dsh_group* group = nullptr;
  accelerator.call(&dsh_accelerator::connect, &job.rendezvous, &group);
  (*job.services)[DSH_GROUP] = group;
  require_same_command(job, ranks);
}

int Session::conclude(bool finished, nlohmann::json summary) {
  summary["plugins"] = progress.state.plugins;
  const auto pretrained = find_interface<dsh_pretrained>(plugins.of_kind("model"), DSH_PRETRAINED);
  if (finished && pretrained && (*pretrained)->write_result != nullptr) {
    pretrained->call(&dsh_pretrained::write_result);
  }
  if (ranks.leads())
    records.write_summary(finished ? "finished" : "stopped", progress.state, summary);
  ranks.barrier();
  events.emit({.type = DSH_EVENT_RUN_END, .flags = finished ? 0 : uint32_t{DSH_FLAG_SUSPENDED}});
  return finished ? kExitFinished : kExitSuspended;
}

void Session::fail(const std::string& message) noexcept {
  events.report_failure(message);
  writer.finish_quietly();
  // The process goes on, and must get back its memory and LibTorch's own kernels.
  if (job.is_guest && ranks.size() == 1) {
    weights.forget();
    plugins.destroy_those_that_compute();
  }
}

}  // namespace dshost
