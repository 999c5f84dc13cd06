// What every part of the loop shares in one rank, and the dsh_run service that shows it to plugins.
#pragma once

#include <dshost/directory.h>
#include <dshost/run.h>

#include <atomic>
#include <optional>
#include <string>
#include <thread>

#include "core/loop/events.hpp"
#include "core/loop/loop_state.hpp"
#include "core/loop/meters.hpp"
#include "core/loop/plugins.hpp"
#include "core/loop/ranks.hpp"
#include "core/loop/requests.hpp"
#include "core/loop/service.hpp"
#include "core/loop/settings.hpp"

namespace dshost {

// "train", "val", "test" or "predict".
std::string split_name(int32_t split);

class Context {
 public:
  explicit Context(const Job& job);

  // Opens the device, joins the other ranks, and creates the plugins.
  void start();

  [[nodiscard]] const dsh_run& run() const { return run_; }
  [[nodiscard]] bool leads() const { return run_.rank == 0; }
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] const std::string& kernels() const { return kernels_; }
  [[nodiscard]] Ranks ranks() const { return {host, status, device_}; }

  void offer(const char* id, const void* table) const;
  // For what every rank finds alike.
  void warn_once(const std::string& message) const;

  // Shows `state` to plugins and to the launcher.
  void publish_progress();

  // Turns a signal, or the end of --max-time, into a request from this rank.
  void watch_for_stop();
  // This rank's requests, which are to travel with a step's gradients. A lone rank sends none: they
  // are agreed at once.
  uint32_t take_requests_to_send();
  // --max-time counts only from here, or a long validation could keep a run from ever moving on.
  void count_a_step() { has_stepped_ = true; }
  // Collective. Finds out now, without waiting for the next step, whether the run must suspend.
  bool agree_on_suspending();

  // What has made this rank's results differ from one run to the next, since it started.
  [[nodiscard]] std::vector<std::string> sources_of_inexactness() const;
  // Collective. Adds those of all ranks to the state.
  void note_inexactness();

  // Collective. Empties `meters` into one row of means over all ranks.
  Row reduce(Meters& meters) const;
  void record(int32_t split, const Row& row, uint32_t flags);

  const Job& job;
  const Host host;
  RankStatus& status;
  const Settings settings;
  Plugins plugins;

  LoopState state;
  dsh_progress progress{.size = DSH_PROGRESS_SIZE};
  Requests requests;
  Events events;
  Meters training_meters;
  Meters* open_meters = &training_meters;  // where plugins' metrics go
  // A request from the thread that captures a step rests on a false progress, and is only noted.
  std::atomic<std::thread::id> capturing_thread;
  bool capture_made_a_request = false;

 private:
  using RunService = Service<dsh_run, Context>;

  [[nodiscard]] dsh_run make_run_table() const;
  void open_accelerator();
  void request(uint32_t bits, int32_t from);
  void log_metric(const char* name, double sum, double weight);
  void sum_over_ranks(double* values, uint64_t count) const;

  RunService run_;
  dsh_directory directory_;
  c10::Device device_{c10::kCPU};
  std::string kernels_;
  std::optional<int64_t> deadline_ns_;
  bool has_stepped_ = false;
};

}  // namespace dshost
