#include "core/resume/conditions.hpp"

#include <dshost/strategy.h>
#include <torch/version.h>

#include <algorithm>
#include <array>
#include <set>

#include "core/data/data_files.hpp"
#include "core/job/job.hpp"
#include "core/job/version.hpp"
#include "core/run/events.hpp"

namespace dshost {

using nlohmann::json;

namespace {

constexpr const char* kStepRanks = "ranks that size a step";
constexpr const char* kAlteringPlugins = "plugins that alter the result";

std::string sample_hash_key(const std::string& data) { return data + " (a hash of some samples)"; }

// These are absent from checkpoints of 1.0, or where the run has no use for them. That means unset.
constexpr std::array kDrawConditions{"data.epoch-samples",          "data.mix",
                                     "data.balance-sources",        "data.balance-classes",
                                     "training data (its weights)", "training data (its classes)",
                                     "training data (its sources)"};
constexpr const char* kValidationSets = "validation data (its sources)";

json with_absent_as_unset(json result) {
  for (const char* name : kDrawConditions) result.emplace(name, nullptr);
  for (const char* name : {"invariant", "skip-spikes"}) result.emplace(name, false);
  if (result.contains("validation samples")) result.emplace(kValidationSets, nullptr);
  return result;
}

bool any_differs(const json& before, const json& now, std::initializer_list<const char*> names) {
  return std::ranges::any_of(names, [&](const char* name) {
    return before.at("result").value(name, json()) != now.at("result").value(name, json());
  });
}

bool step_size_differs(const json& before, const json& now) {
  return any_differs(before, now, {"batch-size", "accumulate", "global-batch-size", "data.frames"});
}

bool schedule_differs(const json& before, const json& now) {
  json schedules = json::object();
  for (const auto& [name, value] : now.at("result").items()) {
    if (name.starts_with("sched.")) schedules[name] = value;
  }
  return !list_changes(before.at("result"), schedules).empty();
}

// Data that is known by its bytes may lie anywhere.
void forget_data_paths(const json& before, json& result) {
  const std::string identity = data_name(DSH_SPLIT_TRAIN);
  if (!before.contains(identity) || !result.contains(identity)) return;
  const auto is_path = [](const json& value) {
    return value.is_string() && value.get<std::string>().starts_with('/');
  };
  for (const auto& [name, value] : before.items()) {
    const bool names_data = name.ends_with("data") || name.ends_with(".dir");
    if (names_data && is_path(value) && is_path(result.value(name, json()))) result.erase(name);
  }
}

bool is_invariant(const json& result) { return result.value("invariant", json()) == true; }

bool has_global_batch_size(const json& result) { return !result.at("global-batch-size").is_null(); }

// When and how a metric is measured matters once a schedule follows it.
void add_cadence_of_monitored_metrics(const Job& job, const Plugins& plugins, json& result) {
  for (const Instance& plugin : plugins.all()) {
    if (plugin.kind != "schedule") continue;
    const json monitor = job.settings.value(plugin.scope + ".monitor", json());
    if (!monitor.is_string()) continue;
    const auto names = monitor.get<std::string>().starts_with("train/")
                           ? std::vector{"log-every"}
                           : std::vector{"val-every", "val-every-epochs", "limit-val-batches"};
    for (const char* name : names) result[name] = job.settings.at(name);
  }
}

bool may_publish(const Instance& plugin) { return listens_to(plugin, DSH_EVENT_PUBLISH); }

// Most callbacks and strategies may come and go. Not so one that averages the weights, say.
std::set<std::string> plugins_that_alter_the_result(const Job& job, const Plugins& plugins) {
  std::set<std::string> names;
  for (const Instance& plugin : plugins.all()) {
    if (plugin.kind != "callback") continue;
    if (may_publish(plugin)) names.insert(plugin.name);
    for (const auto& [setting, value] : job.result_settings.items()) {
      if (setting.starts_with(plugin.scope + ".")) names.insert(plugin.name);
    }
  }
  const Instance& strategy = plugins.of_kind("strategy");
  if (require_interface<dsh_strategy>(strategy, DSH_STRATEGY)->diverges != 0 ||
      may_publish(strategy)) {
    names.insert(strategy.name);
  }
  return names;
}

}  // namespace

json describe_conditions(const Job& job, const Plugins& plugins, const std::string& kernels,
                         const std::map<int32_t, DataDescription>& data) {
  json result = job.result_settings;
  json outlines = json::object();
  for (const auto& [split, description] : data) {
    const std::string name = data_name(split);
    result[split == DSH_SPLIT_TRAIN ? "training samples" : "validation samples"] =
        description.samples;
    if (!description.files.empty()) result[name] = description.files;
    result[sample_hash_key(name)] = description.sample_hash;
    for (const auto& [trait, hash] : description.traits) {
      result[name + " (its " + trait + ")"] = hash;
    }
    outlines[name] = description.outline();
  }
  result[kAlteringPlugins] = plugins_that_alter_the_result(job, plugins);
  for (const char* name : {"init-partial", "init-fresh-state"}) result.erase(name);
  if (result.value("skip-spikes", json()) == true) {
    result["spike-factor"] = job.settings.at("spike-factor");
  }

  add_cadence_of_monitored_metrics(job, plugins, result);

  const Instance& strategy = plugins.of_kind("strategy");
  json rounding{{"ranks", job.world_size},   {"threads", job.settings.at("threads")},
                {"kernels", kernels},        {"dshost", kVersion},
                {"LibTorch", TORCH_VERSION}, {"strategy", strategy.name}};
  for (const auto& [name, value] : job.settings.items()) {
    if (name.starts_with(strategy.scope + ".")) rounding[name] = value;
  }
  if (is_invariant(result)) {
    result["threads"] = rounding["threads"];
  } else if (has_global_batch_size(result)) {
    rounding["batch-size"] = result["batch-size"];
    result.erase("batch-size");
  }
  return {{"result", result},
          {"rounding", rounding},
          {"outlines of the data", outlines},
          {kStepRanks, job.world_size}};
}

// A key that only one side has comes with a plugin that is itself listed, or with a later release.
std::string list_changes(const json& before, const json& now) {
  const auto show = [](const json& value) {
    return value.is_null() ? "unset" : value.dump(-1, ' ', false, json::error_handler_t::replace);
  };
  std::string lines;
  for (const auto& [name, value] : now.items()) {
    const auto old = before.find(name);
    if (old == before.end() || *old == value) continue;
    lines += "\n  " + name + ": " + show(*old) + " -> " + show(value);
  }
  return lines;
}

void carry_over(const json& before, json& now) {
  json& result = now["result"];
  if (result["init-from"].is_null()) {
    result["init-from"] = before.at("result").value("init-from", json());
  }
  if (!step_size_differs(before, now)) {
    now[kStepRanks] = step_ranks(before);
  }
  if (result.contains("validation samples")) return;
  for (const auto& [name, value] : before.at("result").items()) {
    if (name.starts_with("validation ")) result[name] = value;
  }
}

int32_t step_ranks(const json& conditions) {
  return conditions.value(kStepRanks, conditions.at("rounding").at("ranks").get<int32_t>());
}

json as_on_ranks(json conditions, int32_t ranks) {
  conditions[kStepRanks] = conditions["rounding"]["ranks"] = ranks;
  return conditions;
}

std::vector<std::string> take_missing_plugins(json& before, const json& now) {
  auto names = before["result"].value(kAlteringPlugins, std::vector<std::string>());
  before["result"].erase(kAlteringPlugins);
  const auto present = now.at("result").at(kAlteringPlugins).get<std::set<std::string>>();
  std::erase_if(names, [&](const std::string& name) { return present.contains(name); });
  return names;
}

bool length_may_differ(const json& before, const json& now) {
  return step_size_differs(before, now) || order_differs(before, now) ||
         any_differs(before, now, {"data.drop-last", "limit-train-batches"}) ||
         schedule_differs(before, now);
}

bool order_differs(const json& before, const json& now) {
  const bool by_length = !now.at("result").at("data.frames").is_null();
  const auto differs = [&](const char* name) { return any_differs(before, now, {name}); };
  return std::ranges::any_of(kDrawConditions, differs) ||
         any_differs(before, now,
                     {"training samples", "seed", "data.shuffle", "data.subset", "data.frames"}) ||
         (by_length &&
          any_differs(before, now, {"batch-size", "data.grid", "data.sort", "data.drop-last"}));
}

std::string changes_of_result(const json& before, const json& now) {
  json compared = now;
  carry_over(before, compared);
  forget_data_paths(before.at("result"), compared["result"]);
  // Augmented samples may round differently on another processor, though the data is the same.
  const auto moved = [&](const char* name) {
    return before.at("rounding").at(name) != now.at("rounding").at(name);
  };
  const json earlier = before.value("outlines of the data", json::object());
  for (const auto& [name, outline] : now.at("outlines of the data").items()) {
    if ((moved("kernels") || moved("LibTorch")) &&
        (!earlier.contains(name) || outlines_agree(earlier[name], outline))) {
      compared["result"].erase(sample_hash_key(name));
    }
  }
  return list_changes(with_absent_as_unset(before.at("result")),
                      with_absent_as_unset(compared["result"]));
}

std::string changes_of_rounding(const json& before, const json& now) {
  if (is_invariant(before.at("result")) && is_invariant(now.at("result"))) {
    json build;
    for (const char* name : {"kernels", "dshost", "LibTorch"})
      build[name] = now.at("rounding").at(name);
    return list_changes(before.at("rounding"), build);
  }
  json carried = now;
  carry_over(before, carried);
  const std::string changes = list_changes(before.at("rounding"), now.at("rounding"));
  const bool is_routine = now.at("result").value("data.shuffle", json()).is_null();
  const bool keeps_step = !is_routine && step_ranks(carried) != step_ranks(now) &&
                          !has_global_batch_size(now.at("result"));
  return changes +
         (keeps_step && !changes.empty()
              ? "\nThe global batch size stays the same, and is split over the new number of ranks."
              : "");
}

}  // namespace dshost
