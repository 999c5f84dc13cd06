#include "core/loop/continuity.hpp"

#include <dshost/strategy.h>
#include <torch/version.h>

#include <algorithm>
#include <set>

#include "core/job.hpp"
#include "core/loop/data_files.hpp"

namespace dshost {

using nlohmann::json;

namespace {

constexpr const char* kStepRanks = "ranks that size a step";

std::string sample_hash_key(const std::string& data) { return data + " (a hash of some samples)"; }

bool any_differs(const json& before, const json& now, std::initializer_list<const char*> names) {
  return std::ranges::any_of(names, [&](const char* name) {
    return before.at("result").value(name, json()) != now.at("result").value(name, json());
  });
}

// When and how a metric is measured matters once a schedule follows it.
void add_cadence_of_monitored_metrics(const Context& context, json& result) {
  for (const Instance& plugin : context.plugins.all()) {
    if (plugin.kind != "schedule") continue;
    const auto monitor = context.settings.find<std::string>(plugin.scope + ".monitor");
    if (!monitor) continue;
    const auto names = monitor->starts_with("train/")
                           ? std::vector{"log-every"}
                           : std::vector{"val-every", "val-every-epochs", "limit-val-batches"};
    for (const char* name : names) result[name] = context.job.settings.at(name);
  }
}

bool may_publish(const Instance& plugin) { return listens_to(plugin, DSH_EVENT_PUBLISH); }

// Most callbacks and strategies may come and go. Not so one that averages the weights, say.
std::set<std::string> plugins_that_alter_the_result(const Context& context) {
  std::set<std::string> names;
  for (const Instance& plugin : context.plugins.all()) {
    if (plugin.kind != "callback") continue;
    if (may_publish(plugin)) names.insert(plugin.name);
    for (const auto& [setting, value] : context.job.result_settings.items()) {
      if (setting.starts_with(plugin.scope + ".")) names.insert(plugin.name);
    }
  }
  const Instance& strategy = context.plugins.of_kind("strategy");
  if (require_interface<dsh_strategy>(strategy, DSH_STRATEGY)->diverges != 0 ||
      may_publish(strategy)) {
    names.insert(strategy.name);
  }
  return names;
}

}  // namespace

json describe_conditions(const Context& context, const std::map<int32_t, DataDescription>& data) {
  json result = context.job.result_settings;
  json outlines;
  for (const auto& [split, description] : data) {
    const std::string name = data_name(split);
    result[split == DSH_SPLIT_TRAIN ? "training samples" : "validation samples"] =
        description.samples;
    if (!description.files.empty()) result[name] = description.files;
    result[sample_hash_key(name)] = description.sample_hash;
    outlines[name] = description.outline();
  }
  result["plugins that alter the result"] = plugins_that_alter_the_result(context);
  result.erase("init-partial");

  add_cadence_of_monitored_metrics(context, result);

  const Instance& strategy = context.plugins.of_kind("strategy");
  json rounding{
      {"ranks", context.run().world_size}, {"threads", context.job.settings.at("threads")},
      {"kernels", context.kernels()},      {"dshost", DSHOST_VERSION},
      {"LibTorch", TORCH_VERSION},         {"strategy", strategy.name}};
  for (const auto& [name, value] : context.job.settings.items()) {
    if (name.starts_with(strategy.scope + ".")) rounding[name] = value;
  }
  if (context.settings.find<int64_t>("global-batch-size")) {
    rounding["batch-size"] = result["batch-size"];
    result.erase("batch-size");
  }
  return {{"result", result},
          {"rounding", rounding},
          {"outlines of the data", outlines},
          {kStepRanks, context.run().world_size}};
}

// A key that only one side has comes with a plugin that is itself listed, or with a later release.
std::string list_changes(const json& before, const json& now, const std::string& prefix) {
  const auto show = [](const json& value) {
    return value.is_null() ? "unset" : value.dump(-1, ' ', false, json::error_handler_t::replace);
  };
  std::string lines;
  for (const auto& [name, value] : now.items()) {
    const auto old = before.find(name);
    if (!name.starts_with(prefix) || old == before.end() || *old == value) continue;
    lines += "\n  " + name + ": " + show(*old) + " -> " + show(value);
  }
  return lines;
}

void carry_over(const json& before, json& now) {
  json& result = now["result"];
  if (result["init-from"].is_null()) {
    result["init-from"] = before.at("result").value("init-from", json());
  }
  if (!any_differs(before, now, {"batch-size", "accumulate", "global-batch-size", "data.frames"})) {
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

bool order_differs(const json& before, const json& now) {
  const bool by_length = !now.at("result").at("data.frames").is_null();
  return any_differs(before, now,
                     {"training samples", "seed", "data.shuffle", "data.subset", "data.frames"}) ||
         (by_length &&
          any_differs(before, now, {"batch-size", "data.grid", "data.sort", "data.drop-last"}));
}

void check_result(const Context& context, const json& before, const json& now,
                  const std::string& origin) {
  json compared = now;
  carry_over(before, compared);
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
  refuse_changes(context, list_changes(before.at("result"), compared["result"]), origin);
}

void refuse_changes(const Context& context, const std::string& changes, const std::string& origin) {
  if (changes.empty()) return;
  const std::string message =
      "settings that alter the result differ from " + origin + ":" + changes;
  if (!context.settings.get<bool>("allow-changes")) {
    throw UsageError(message +
                     "\nPass --allow-changes to go on with them, or use another --run-dir.");
  }
  context.warn_once(message);
}

void warn_of_rounding(const Context& context, const json& before, const json& now) {
  const std::string rounding = list_changes(before.at("rounding"), now.at("rounding"));
  if (rounding.empty()) return;
  json carried = now;
  carry_over(before, carried);
  const bool keeps_step = step_ranks(carried) != context.run().world_size &&
                          !context.settings.find<int64_t>("global-batch-size");
  context.warn_once("this run will not match an unbroken one bit for bit:" + rounding +
                    (keeps_step ? "\nEach step keeps its samples, which the ranks share." : ""));
}

}  // namespace dshost
