#include "core/run/config.hpp"

#include <dshost/run.h>

#include <algorithm>

#include "core/job/job.hpp"

namespace dshost {
namespace {

using nlohmann::json;

class Reader {
 public:
  explicit Reader(const json& settings) : settings_(&settings) {}

  template <class T>
  [[nodiscard]] std::optional<T> find(const std::string& name) const {
    const json& value = settings_->at(name);
    return value.is_null() ? std::nullopt : std::optional(value.get<T>());
  }

  template <class T>
  [[nodiscard]] T get(const std::string& name) const {
    return settings_->at(name).get<T>();
  }

  [[nodiscard]] bool is(const std::string& name, const char* choice) const {
    return settings_->at(name) == choice;
  }

  [[nodiscard]] Wish wish(const std::string& name, const char* yes) const {
    if (is(name, "auto")) return Wish::kAuto;
    return is(name, yes) ? Wish::kOn : Wish::kOff;
  }

 private:
  const json* settings_;
};

OptimizerConfig read_optimizer(const Reader& read, const std::string& name, int32_t pass) {
  const std::string suffix = name.empty() ? "" : "." + name;
  const std::string optim = "optim" + suffix;
  const std::string sched = "sched" + suffix;
  return {.name = name,
          .pass = pass,
          .scope = optim,
          .schedule_scope = sched,
          .rate = read.get<double>(optim + ".lr"),
          .layer_decay = read.get<double>(optim + ".layer-decay"),
          .no_decay = read.find<std::string>(optim + ".no-decay").value_or(""),
          .freeze = read.find<std::string>(optim + ".freeze").value_or(""),
          .counts_epochs = read.is(sched + ".interval", "epoch"),
          .schedule_length = read.find<int64_t>(sched + ".total")};
}

ModelConfig read_model(const Reader& read, const Job& job) {
  ModelConfig model{.trains = job.command == DSH_FIT, .recomputes = read.get<bool>("recompute")};
  if (read.is("precision", "bf16")) model.precision = Precision::kBf16;
  if (read.is("precision", "fp16")) model.precision = Precision::kFp16;

  const json& manifest = std::ranges::find(job.plugins, "model", &JobPlugin::kind)->manifest;
  model.is_invariant = read.find<bool>("invariant").value_or(false);
  model.is_routine = manifest.value("routine", false);
  if (model.is_routine) {
    model.optimizers.resize(1);
    model.losses = {"loss"};
    return model;
  }
  json declared = manifest.value("optimizers", json::array());
  if (declared.empty()) declared.push_back({{"name", ""}});
  for (const json& entry : declared) {
    const std::string loss = entry.value("loss", "loss");
    const auto pass = std::ranges::find(model.losses, loss) - model.losses.begin();
    if (pass == std::ssize(model.losses)) model.losses.push_back(loss);
    model.optimizers.push_back(read_optimizer(read, entry.at("name"), static_cast<int32_t>(pass)));
  }
  return model;
}

DataConfig read_data(const Reader& read) {
  if (read.get<bool>("invariant") &&
      (!read.find<int64_t>("global-batch-size") || read.find<int64_t>("data.frames"))) {
    throw UsageError(
        "--invariant needs steps that are the same on any number of ranks: give "
        "--global-batch-size, and neither --accumulate nor --data.frames");
  }
  return {.batch_size = read.get<int64_t>("batch-size"),
          .accumulate = read.get<int64_t>("accumulate"),
          .global_batch_size = read.find<int64_t>("global-batch-size"),
          .shuffle = read.get<bool>("data.shuffle"),
          .subset = read.find<int64_t>("data.subset"),
          .drop_last = read.get<bool>("data.drop-last"),
          .frames = read.find<int64_t>("data.frames"),
          .grid = read.get<int64_t>("data.grid"),
          .rising = read.is("data.sort", "rising"),
          .prefetch = read.find<int64_t>("data.prefetch"),
          .is_invariant = read.get<bool>("invariant"),
          .mix = read.find<std::string>("data.mix"),
          .balance_sources = read.find<double>("data.balance-sources"),
          .balance_classes = read.find<double>("data.balance-classes"),
          .epoch_samples = read.find<int64_t>("data.epoch-samples")};
}

StepConfig read_step(const Reader& read) {
  return {.first_loss_scale =
              read.is("precision", "fp16") ? read.find<double>("loss-scale") : std::nullopt,
          .loss_scale_window = read.get<int64_t>("loss-scale-window"),
          .clip_norm = read.find<double>("clip-norm"),
          .skips_non_finite = read.is("non-finite", "skip"),
          .late_checks = read.wish("check-steps", "late"),
          .replay = read.wish("replay", "on"),
          .timeout = read.get<double>("timeout"),
          .seed = read.get<uint64_t>("seed")};
}

StepConfig read_cores_step(const Reader& read, const Job& job) {
  StepConfig step = read_step(read);
  const Wish recheck = read.wish("recheck", "on");
  step.rechecks = recheck == Wish::kAuto ? read.get<bool>("invariant") : recheck == Wish::kOn;
  step.skips_spikes = read.get<bool>("skip-spikes");
  step.spike_factor = read.get<double>("spike-factor");
  step.is_rerun = job.rerun_step.has_value();
  return step;
}

LoopConfig read_loop(const Reader& read, const Job& job) {
  LoopConfig loop{.limits = {read.find<int64_t>("max-steps"), read.find<int64_t>("max-epochs")},
                  .stop_at_step = read.find<int64_t>("stop-at-step"),
                  .validate_every = read.find<int64_t>("val-every"),
                  .validate_every_epochs = read.get<int64_t>("val-every-epochs"),
                  .saves = !job.rerun_step,
                  .log_every = read.get<int64_t>("log-every"),
                  .sanity_batches = read.get<int64_t>("sanity-batches")};
  // A run without any limit trains for one epoch.
  if (!loop.limits.steps && !loop.limits.epochs && !read.find<double>("max-time")) {
    loop.limits.epochs = 1;
  }
  for (int32_t split = 0; split < std::ssize(loop.batch_limits); ++split) {
    const std::string name = "limit-" + split_name(split) + "-batches";
    loop.batch_limits.at(split) = {name, read.find<double>(name)};
  }
  return loop;
}

// The routine says when to validate and when to finish.
LoopConfig read_routines_loop(const Reader& read) {
  return {.stop_at_step = read.find<int64_t>("stop-at-step"),
          .validate_every_epochs = std::nullopt,
          .validates_at_the_end = false,
          .log_every = read.get<int64_t>("log-every")};
}

}  // namespace

Config read_config(const Job& job) {
  const Reader read(job.settings);
  const ModelConfig model = read_model(read, job);
  return {.seed = read.get<uint64_t>("seed"),
          .threads = read.find<int>("threads"),
          .max_time = read.find<double>("max-time"),
          .output = read.find<std::string>("output"),
          .model = model,
          .data = model.is_routine ? DataConfig{} : read_data(read),
          .step = model.is_routine ? read_step(read) : read_cores_step(read, job),
          .loop = model.is_routine ? read_routines_loop(read) : read_loop(read, job),
          .start = {.resume = ResumeFrom(read.get<std::string>("resume")),
                    .allows_changes = read.get<bool>("allow-changes"),
                    .init_from = read.find<std::string>("init-from"),
                    .init_partial = read.get<bool>("init-partial"),
                    .init_fresh_state = read.get<bool>("init-fresh-state")}};
}

}  // namespace dshost
