#include "core/loop/context.hpp"

#include <ATen/Parallel.h>

#include <array>
#include <cmath>

#include "core/job.hpp"
#include "core/loop/agreement.hpp"
#include "core/loop/generators.hpp"

namespace dshost {

std::string split_name(int32_t split) {
  return std::array{"train", "val", "test", "predict"}.at(split);
}

Context::Context(const Job& job)
    : job(job),
      host(job.host),
      status(*job.status),
      settings(job.settings),
      plugins(job),
      events(status),
      run_(*this, host, make_run_table()),
      directory_{DSH_DIRECTORY_SIZE, job.output_dir.c_str(), job.run_dir.c_str()} {
  offer(DSH_RUN, &run());
  offer(DSH_DIRECTORY, &directory_);
  if (const auto seconds = settings.find<double>("max-time")) {
    constexpr double kCentury = 3.2e9;
    deadline_ns_ = monotonic_ns() + std::llround(std::min(*seconds, kCentury) * 1e9);
  }
}

dsh_run Context::make_run_table() const {
  return {.size = DSH_RUN_SIZE,
          .command = job.command,
          .rank = job.rank,
          .world_size = job.world_size,
          .local_rank = job.local_rank,
          .local_size = job.local_size,
          .seed = static_cast<uint64_t>(settings.get<int64_t>("seed")),
          .directory = job.output_name.c_str(),
          .progress = &progress,
          .request = [](const dsh_run* run, uint32_t bits,
                        int32_t from) { RunService::owner(run).request(bits, from); },
          .log_metric = RunService::serve<&Context::log_metric>,
          .last_metric =
              [](const dsh_run* run, const char* name, double* value) {
                const Row& metrics = RunService::owner(run).state.last_metrics;
                const auto found = metrics.find(name);
                if (found == metrics.end()) return 0;
                *value = found->second;
                return 1;
              },
          .sum_over_ranks = RunService::serve<&Context::sum_over_ranks>,
          .stop_signal =
              [](const dsh_run* run) { return RunService::owner(run).job.stop_signal->load(); }};
}

void Context::start() {
  open_accelerator();
  events.enter(Activity::kStarting);
  seed_generators(device_, derive_seed(run_.seed, SeedUse::kRootUnit));
  while (const Instance* instance = plugins.create_next()) events.subscribe(*instance);
  events.subscribe(plugins.all().front());
}

void Context::open_accelerator() {
  const auto accelerator =
      require_interface<dsh_accelerator>(*plugins.create_next(), DSH_ACCELERATOR);
  at::set_num_threads(static_cast<int>(settings.get<int64_t>("threads")));
  run_.device = accelerator.ask(&dsh_accelerator::device);
  device_ = c10::Device(run_.device);
  kernels_ = accelerator.ask(&dsh_accelerator::kernels);
  host.debug(std::string("on ") + run_.device + ": " + kernels_);
  if (accelerator->synchronize != nullptr) {
    events.set_device_wait([accelerator] { accelerator.call(&dsh_accelerator::synchronize); });
  }
  if (job.world_size == 1) return;

  events.enter(Activity::kConnecting);
  const dsh_group* group = nullptr;
  accelerator.call(&dsh_accelerator::connect, &job.rendezvous, &group);
  offer(DSH_GROUP, group);
  check_that_ranks_agree(*this);
}

void Context::offer(const char* id, const void* table) const { (*job.services)[id] = table; }

void Context::warn_once(const std::string& message) const {
  if (leads()) host.warn(message);
}

void Context::publish_progress() {
  progress.step = state.step;
  progress.epoch = state.epoch;
  progress.samples = state.samples;
  progress.epoch_step = state.epoch_step;
  status.step.store(state.step, std::memory_order_relaxed);
  status.epoch.store(state.epoch, std::memory_order_relaxed);
  status.samples.store(state.samples, std::memory_order_relaxed);
}

void Context::watch_for_stop() {
  if (*job.stop_signal != 0 || (has_stepped_ && deadline_ns_ && monotonic_ns() >= *deadline_ns_)) {
    requests.propose(DSH_REQUEST_SUSPEND);
  }
}

uint32_t Context::take_requests_to_send() {
  watch_for_stop();
  const uint32_t own = requests.take_proposed();
  if (run_.world_size > 1) return own;
  requests.agree(own);
  return 0;
}

bool Context::agree_on_suspending() {
  watch_for_stop();
  if (ranks().any((requests.proposed() & DSH_REQUEST_SUSPEND) != 0)) {
    requests.agree(DSH_REQUEST_SUSPEND);
  }
  return requests.is_agreed(DSH_REQUEST_SUSPEND);
}

std::vector<std::string> Context::sources_of_inexactness() const {
  const auto accelerator =
      require_interface<dsh_accelerator>(plugins.all().front(), DSH_ACCELERATOR);
  std::vector<std::string> names;
  if (accelerator->source_of_inexactness == nullptr) return names;
  while (const char* name =
             accelerator.ask(&dsh_accelerator::source_of_inexactness, names.size())) {
    names.emplace_back(name);
  }
  return names;
}

void Context::note_inexactness() {
  for (const std::string& names : ranks().gather(nlohmann::json(sources_of_inexactness()).dump())) {
    state.inexact.merge(nlohmann::json::parse(names).get<std::set<std::string>>());
  }
}

Row Context::reduce(Meters& meters) const {
  // Gathered, not summed, since a rank may have metrics that another lacks.
  Meters all;
  for (const std::string& bytes : ranks().gather(meters.to_bytes())) all.add_bytes(bytes);
  meters.clear();
  return all.means();
}

void Context::record(int32_t split, const Row& row, uint32_t flags) {
  std::vector<const char*> names;
  std::vector<double> values;
  for (const auto& [name, value] : row) {
    names.push_back(name.c_str());
    values.push_back(value);
    // Timings differ between ranks and between equal runs, so no decision may rest on them.
    if (!name.starts_with("time/")) state.last_metrics[name] = value;
  }
  events.emit({.type = DSH_EVENT_METRICS,
               .flags = flags,
               .split = split,
               .metric_count = row.size(),
               .metric_names = names.data(),
               .metric_values = values.data()});
}

void Context::request(uint32_t bits, int32_t from) {
  if (std::this_thread::get_id() == capturing_thread) {
    capture_made_a_request = true;
  } else {
    requests.add(bits, from);
  }
}

void Context::log_metric(const char* name, double sum, double weight) {
  const std::string text = name != nullptr ? name : "";
  if (text.empty() || text == "step" || text == "epoch") {
    throw std::invalid_argument("a metric cannot be named '" + text + "'");
  }
  open_meters->add(text, sum, weight);
}

void Context::sum_over_ranks(double* values, uint64_t count) const { ranks().sum({values, count}); }

}  // namespace dshost
