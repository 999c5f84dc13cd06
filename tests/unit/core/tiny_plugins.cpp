#include "tests/unit/core/tiny_plugins.hpp"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <dshost/data.h>
#include <dshost/model.h>
#include <dshost/optimizer.h>
#include <dshost/schedule.h>

#include <cmath>
#include <dshost/sdk/tensor.hpp>

namespace dshost {
namespace {

TinyHost& own(void* self) { return *static_cast<TinyHost*>(self); }

constexpr dsh_accelerator kAccelerator{.size = DSH_ACCELERATOR_SIZE,
                                       .device = [](void*) { return "cpu"; },
                                       .kernels = [](void*) { return "tiny"; }};

constexpr dsh_data kData{
    .size = DSH_DATA_SIZE,
    .open = [](void* self, int32_t split, dsh_split* info) -> dsh_error* {
      const TinyRun& run = *own(self).run;
      info->samples = split == DSH_SPLIT_TRAIN ? run.samples : run.validation_samples;
      return nullptr;
    },
    .load = [](void*, const dsh_batch_request*) -> dsh_error* { return nullptr; }};

dsh_error* build(void* self, const dsh_builder* builder, dsh_model_traits* /*traits*/) {
  own(self).weight = at::zeros({1});
  const dsh_weight_spec spec{
      .size = DSH_WEIGHT_SPEC_SIZE, .name = "w", .tensor = lend(own(self).weight)};
  return builder->add_weight(builder, &spec);
}

dsh_error* step(void* self, const dsh_step* step) {
  const TinyRun& run = *own(self).run;
  const bool trains = step->split == DSH_SPLIT_TRAIN;
  std::vector<float> inputs;
  for (const int64_t key : std::span(step->keys, step->sample_count)) {
    if (trains && run.weightless.contains(key)) continue;
    inputs.push_back(trains && run.poisoned.contains(key) ? NAN
                                                          : static_cast<float>(input_of(key)));
  }
  const at::Tensor loss = at::tensor(inputs).mul(own(self).weight.sub(3)).square().sum();
  const at::Tensor count = at::tensor(std::ssize(inputs));
  return step->set_loss(step, lend(loss), {.tensor = lend(count)});
}

constexpr dsh_model kModel{.size = DSH_MODEL_SIZE, .build = build, .step = step};

constexpr dsh_strategy kStrategy{
    .size = DSH_STRATEGY_SIZE,
    .add_unit = [](void*, const dsh_unit*) -> dsh_error* { return nullptr; },
    .start = [](void* self, const dsh_slice* const** slices, uint64_t* count) -> dsh_error* {
      TinyHost& host = own(self);
      host.values = host.weight.variable_data();
      host.slice = {.size = DSH_SLICE_SIZE, .saved_here = 1, .values = lend(host.values)};
      host.slices = &host.slice;
      *slices = &host.slices;
      *count = 1;
      return nullptr;
    },
    .backward = [](void*, const dsh_backward* backward) -> dsh_error* {
      borrow(backward->loss).backward(borrow(backward->seed));
      return nullptr;
    },
    .reduce = [](void* self, int32_t, dsh_tensor*) -> dsh_error* {
      own(self).slice.gradient = lend(own(self).weight.grad());
      return nullptr;
    },
    .squared_norm = [](void* self, int32_t, dsh_tensor* squares) -> dsh_error* {
      const at::Tensor& gradient = own(self).weight.grad();
      borrow(squares).fill_(gradient.defined() ? std::pow(gradient.item<double>(), 2) : 0);
      return nullptr;
    },
    .end_pass = [](void* self, int32_t, int32_t) -> dsh_error* {
      own(self).weight.mutable_grad().reset();
      own(self).run->weight = own(self).values.item<float>();
      return nullptr;
    }};

constexpr dsh_optimizer kOptimizer{
    .size = DSH_OPTIMIZER_SIZE,
    .slot_name = [](void*, uint64_t) -> const char* { return nullptr; },
    .update = [](void*, const dsh_update* update) -> dsh_error* {
      if (update->skip != nullptr && borrow(update->skip).item<bool>()) return nullptr;
      borrow(update->values[0]).sub_(borrow(update->gradients[0]).mul(borrow(update->device_rate)));
      return nullptr;
    },
    .obeys_skip = 1};

constexpr dsh_schedule kSchedule{
    .size = DSH_SCHEDULE_SIZE,
    .rate = [](void*, const dsh_schedule_point* point, double* rate) -> dsh_error* {
      *rate = point->base_rate;
      return nullptr;
    }};

std::string word_for(const dsh_event& event, const dsh_progress& progress) {
  const std::string step = std::to_string(progress.step);
  switch (event.type) {
    case DSH_EVENT_STEP_END:
      return (event.flags & DSH_FLAG_SKIPPED) != 0 ? "skip" : "step " + step;
    case DSH_EVENT_METRICS:
      return ((event.flags & DSH_FLAG_CLOSING) != 0 ? "closing " : "") +
             std::string(event.split == DSH_SPLIT_TRAIN ? "row " : "val ") + step;
    case DSH_EVENT_EPOCH_END:
      return "epoch " + std::to_string(progress.epoch);
    case DSH_EVENT_SAVE:
      return "save " + step;
    default:
      return "";
  }
}

dsh_error* on_event(void* self, const dsh_event* event) {
  TinyRun& run = *own(self).run;
  const auto& service = Host(&own(self)).service<dsh_run>(DSH_RUN);
  if (std::string word = word_for(*event, *service.progress); !word.empty())
    run.history.push_back(std::move(word));
  if (event->type == DSH_EVENT_METRICS) {
    Row& row = run.rows.emplace_back();
    for (uint64_t i = 0; i < event->metric_count; ++i)
      row[event->metric_names[i]] = event->metric_values[i];
  }
  for (const auto& listener : run.listeners) listener(*event, service);
  return nullptr;
}

constexpr auto kPromises = [](void*) -> uint64_t { return DSH_PROMISE_LATE_CHECKS; };

constexpr dsh_callback kSilent{.size = DSH_CALLBACK_SIZE,
                               .subscriptions = [](void*) -> uint64_t { return 0; },
                               .promises = kPromises};

constexpr dsh_callback kListener{
    .size = DSH_CALLBACK_SIZE,
    .subscriptions = [](void*) -> uint64_t {
      return ~(DSH_EVENT_BIT(DSH_EVENT_BEFORE_UPDATE) | DSH_EVENT_BIT(DSH_EVENT_SPAN));
    },
    .on_event = on_event,
    .promises = kPromises};

// Each plugin offers every interface, and the core takes the one of its kind.
template <const dsh_callback& Callback>
constexpr dsh_plugin kPlugin{
    .size = DSH_PLUGIN_SIZE,
    .create = [](const dsh_host* host, void** self) -> dsh_error* {
      *self = static_cast<TinyHost*>(const_cast<dsh_host*>(host));  // NOLINT(*-const-cast)
      return nullptr;
    },
    .get_interface = [](void*, const char* id) -> const void* {
      const std::map<std::string_view, const void*> tables{{DSH_ACCELERATOR, &kAccelerator},
                                                           {DSH_DATA, &kData},
                                                           {DSH_MODEL, &kModel},
                                                           {DSH_STRATEGY, &kStrategy},
                                                           {DSH_OPTIMIZER, &kOptimizer},
                                                           {DSH_SCHEDULE, &kSchedule},
                                                           {DSH_CALLBACK, &Callback}};
      return tables.contains(id) ? tables.at(id) : nullptr;
    }};

}  // namespace

std::vector<JobPlugin> tiny_plugins(const TinyHost& host) {
  std::vector<JobPlugin> plugins;
  const auto add = [&](const char* kind, const char* scope, const dsh_plugin& table) {
    plugins.push_back({"tiny", kind, scope, nlohmann::json::object(), &table, &host});
  };
  for (const char* kind : {"accelerator", "model", "strategy"}) add(kind, kind, kPlugin<kSilent>);
  add("optimizer", "optim", kPlugin<kSilent>);
  add("schedule", "sched", kPlugin<kSilent>);
  add("callback", "listener", kPlugin<kListener>);
  return plugins;
}

}  // namespace dshost
