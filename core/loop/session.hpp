// The parts of one rank that exist before its plugins do, so that a plugin's constructor can look
// up every service. Only the commands see it whole: they hand each class the parts that it uses.
#pragma once

#include "core/job/job.hpp"
#include "core/media/media_service.hpp"
#include "core/model/model_weights.hpp"
#include "core/model/saved_weights.hpp"
#include "core/resume/checkpoint_writer.hpp"
#include "core/resume/run_records.hpp"
#include "core/run/device.hpp"
#include "core/run/request_exchange.hpp"
#include "core/run/run_service.hpp"

namespace dshost {

struct Session {
  Session(const Job& job, Config config);

  // Collective. Creates the plugins, runs the job's command, and returns its exit status.
  int run();

  // Collective. The first part of `run`.
  void create_plugins();

  // Collective. Builds the model, which until then may read the state that `saved` has opened.
  void build_model(bool saved_weights_follow);

  // Collective. How every command ends, short of a failure: it writes summary.json, tells the
  // listeners, and returns the exit status.
  int conclude(bool finished, nlohmann::json summary);

  // Tells the listeners of a failure, and lets a checkpoint that is being written arrive.
  void fail(const std::string& message) noexcept;

  const Job& job;
  const Config config;
  Plugins plugins{job};
  Events events{*job.status};
  Device device;
  Ranks ranks{job, device.get()};
  Progress progress{*job.status};
  Requests requests;
  RequestExchange exchange{requests, ranks, *job.stop_signal, config.max_time};
  Meters training_meters;
  MetricLog metric_log{training_meters};
  ModelWeights weights{config.model, ranks, events, *job.services};
  SavedWeights saved{ranks, *job.services};
  RunRecords records{job};
  CheckpointWriter writer{job, ranks, events};

 private:
  int run_command();
  void open_device();

  RunService run_service_{{job, ranks, progress, requests, metric_log}, config.seed};
  MediaRouter media_router_{{ranks, progress.state, events, requests}, config.model.trains};
  MediaService media_service_{media_router_, ranks.host(), *job.services};
};

// The commands. All are collective, and return the exit status.
int fit(Session& run);
int fit_routine(Session& run);  // for a model that runs its own steps
int rerun(Session& run);
int evaluate(Session& run);  // validate, test and predict

}  // namespace dshost
