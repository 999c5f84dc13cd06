#include "core/run/loop_state.hpp"

#include <limits>
#include <nlohmann/json.hpp>

namespace dshost {
namespace {

template <class State, class Visit>
void for_each_plain_field(State& state, const Visit& visit) {
  visit("step", state.step);
  visit("epoch", state.epoch);
  visit("samples", state.samples);
  visit("epoch_step", state.epoch_step);
  visit("cursor", state.cursor);
  visit("loss_weight", state.loss_weight);
  visit("epoch_started", state.epoch_started);
  visit("epoch_end_due", state.epoch_end_due);
  visit("validation_due", state.validation_due);
  visit("row_due", state.has_unlogged_steps);
  visit("validated_step", state.validated_step);
  visit("requests", state.requests);
  visit("stopped_early", state.stopped_early);
  visit("loss_scale", state.loss_scale);
  visit("updates_at_this_scale", state.updates_at_this_scale);
  visit("skipped_steps", state.skipped_steps);
  visit("skipped_in_a_row", state.skipped_in_a_row);
}

// JSON has only null for what is not finite.
Row read_row(const nlohmann::json& json) {
  Row row;
  for (const auto& [name, value] : json.items()) {
    row[name] = value.is_null() ? std::numeric_limits<double>::quiet_NaN() : value.get<double>();
  }
  return row;
}

}  // namespace

void to_json(nlohmann::json& json, const PluginBuild& build) {
  json = {{"name", build.name},
          {"kind", build.kind},
          {"version", build.version},
          {"hash", build.hash},
          {"from_step", build.from_step}};
}

void from_json(const nlohmann::json& json, PluginBuild& build) {
  build = {json.at("name"), json.at("kind"), json.at("version"), json.at("hash"),
           json.at("from_step")};
}

void to_json(nlohmann::json& json, const LoopState& state) {
  for_each_plain_field(state, [&](const char* name, const auto& field) { json[name] = field; });
  if (state.held_requests != 0) json["held_requests"] = state.held_requests;
  if (!state.inexact.empty()) json["inexact"] = state.inexact;
  if (!state.recent.empty()) json["recent"] = state.recent;
  json["step_values"] = state.step_values;
  json["last_metrics"] = state.last_metrics;
  json["schedules"] = nlohmann::json::object();
  for (const auto& [scope, schedule] : state.schedules) {
    json["schedules"][scope] = {{"updates", schedule.updates}, {"total", schedule.total}};
  }
}

void from_json(const nlohmann::json& json, LoopState& state) {
  for_each_plain_field(state, [&](const char* name, auto& field) { json.at(name).get_to(field); });
  state.held_requests = json.value("held_requests", 0U);
  state.inexact = json.value("inexact", std::set<std::string>());
  state.recent = json.value("recent", decltype(state.recent)());
  state.step_values = read_row(json.at("step_values"));
  state.last_metrics = read_row(json.at("last_metrics"));
  for (const auto& [scope, schedule] : json.at("schedules").items()) {
    state.schedules[scope] = {.updates = schedule.at("updates"), .total = schedule.at("total")};
  }
}

nlohmann::json course_of(const LoopState& state) {
  return {{"began_at", state.time.began_at},
          {"kept_step_seconds", state.time.kept_step_seconds},
          {"faulty_attempts", state.faulty_attempts},
          {"plugins", state.plugins}};
}

void restore_course(const nlohmann::json& course, LoopState& state) {
  course.at("began_at").get_to(state.time.began_at);
  course.at("kept_step_seconds").get_to(state.time.kept_step_seconds);
  course.at("faulty_attempts").get_to(state.faulty_attempts);
  state.plugins = course.value("plugins", std::vector<PluginBuild>());
}

}  // namespace dshost
