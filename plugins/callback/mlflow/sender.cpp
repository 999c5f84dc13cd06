#include "sender.hpp"

#include <utility>

#include "names.hpp"

namespace dshost::mlflow {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr size_t kMetricsInBatch = 1000;
constexpr size_t kLongestText = 6000;
// MLflow takes 100, but only 1 MB, and JSON may write a byte as six.
constexpr size_t kTextsInBatch = 25;
constexpr const char* kRunTag = "dshost.run_id";

std::map<std::string, std::string> read_texts(const json& list) {
  std::map<std::string, std::string> texts;
  for (const json& entry : list) texts[entry.at("key")] = entry.value("value", "");
  return texts;
}

std::string text_of(const json& setting) {
  const std::string text = setting.is_string() ? setting.get<std::string>() : setting.dump();
  return std::string(cut_to(text, kLongestText));
}

// The path at which the server passes artifacts on, unless clients are to write them directly.
std::optional<std::string> proxied_path(const std::string& uri) {
  constexpr std::string_view kScheme = "mlflow-artifacts:";
  constexpr std::string_view kRoute = "/api/2.0/mlflow-artifacts/artifacts";
  if (const size_t route = uri.find(kRoute); route != std::string::npos) {
    return uri.substr(route + kRoute.size());
  }
  if (!uri.starts_with(kScheme)) return std::nullopt;
  const std::string rest = uri.substr(kScheme.size());
  return rest.starts_with("//") ? rest.substr(std::min(rest.find('/', 2), rest.size())) : rest;
}

}  // namespace

Sender::Sender(Server server, Journal journal, Warn inform, Warn warn)
    : server_(std::move(server)),
      journal_(std::move(journal)),
      inform_(std::move(inform)),
      warn_(std::move(warn)) {}

bool Sender::send_some(const Status& status, const std::stop_token& stop) {
  server_.give_up_on(stop);
  if (!std::exchange(is_connected_, false)) connect();
  const bool has_all_records = send_records();
  if (status.word != status_ && (has_all_records || status.end_time == 0)) {
    json update{{"run_id", delivery_.mlflow_run}, {"status", status.word}};
    if (status.end_time != 0) update["end_time"] = status.end_time;
    server_.post("runs/update", update);
    status_ = status.word;
  }
  const bool has_all = has_all_records && send_artifact();
  is_connected_ = true;
  return has_all;
}

void Sender::connect() {
  const std::string experiment = find_experiment();
  const json run = find_run(experiment);
  const json& info = run.at("info");
  // Another server, or one that has lost the run, gets everything.
  if (info.at("run_id") != delivery_.mlflow_run) {
    delivery_.mlflow_run = info.at("run_id");
    delivery_.sent = delivery_.artifacts_sent = 0;
    journal_.record(delivery_);
  }
  status_ = info.value("status", "");
  artifact_uri_ = info.value("artifact_uri", "");
  params_ = read_texts(run.value("/data/params"_json_pointer, json::array()));
  tags_ = read_texts(run.value("/data/tags"_json_pointer, json::array()));
  known_ = KnownPoints(run);
  if (std::exchange(announced_run_, delivery_.mlflow_run) != delivery_.mlflow_run) {
    inform_("logging to " + server_.address() + "/#/experiments/" + experiment + "/runs/" +
            delivery_.mlflow_run);
  }
}

std::string Sender::find_experiment() {
  try {
    return server_.get("experiments/get-by-name", {{"experiment_name", delivery_.experiment}})
        .at("experiment")
        .at("experiment_id");
  } catch (const Refusal& refusal) {
    if (refusal.status != 404) throw;
  }
  try {
    return server_.post("experiments/create", {{"name", delivery_.experiment}}).at("experiment_id");
  } catch (const Refusal& refusal) {
    if (refusal.status != 400) throw;
  }
  // Runs that start together race to make it.
  return server_.get("experiments/get-by-name", {{"experiment_name", delivery_.experiment}})
      .at("experiment")
      .at("experiment_id");
}

// By its tag, since a process may die between making the run and noting its id.
json Sender::find_run(const std::string& experiment) {
  const std::string id = folder_for(journal_.run_id());
  const json found =
      server_.post("runs/search", {{"experiment_ids", {experiment}},
                                   {"filter", "tags.`" + std::string(kRunTag) + "` = '" + id + "'"},
                                   {"max_results", 1}});
  if (!found.value("runs", json::array()).empty()) return found["runs"][0];

  int64_t start_time = now_ms();
  journal_.read(0, [&](const json& first, uint64_t) {
    start_time = first["time"];
    return false;
  });
  const json tags = json::array(
      {{{"key", kRunTag}, {"value", id}}, {{"key", "mlflow.source.name"}, {"value", "dshost"}}});
  return server_
      .post("runs/create", {{"experiment_id", experiment},
                            {"run_name", cut_to(delivery_.run_name, kLongestKey)},
                            {"start_time", start_time},
                            {"tags", tags}})
      .at("run");
}

bool Sender::send_records() {
  json points = json::array();
  Texts names;
  uint64_t reached = delivery_.sent;
  const bool has_all = journal_.read(reached, [&](const json& record, uint64_t end) {
    const json metrics = record.value("metrics", json::object());
    if (!points.empty() && points.size() + metrics.size() > kMetricsInBatch) return false;
    for (const auto& [key, value] : metrics.items()) {
      if (known_.holds(server_, key, record["step"], to_real(value))) continue;
      points.push_back({{"key", key},
                        {"value", value},
                        {"timestamp", record["time"]},
                        {"step", record["step"]}});
    }
    if (record.contains("settings")) send_settings(record["settings"]);
    const json renamed = record.value("names", json::object());
    for (const auto& [key, name] : renamed.items()) names["dshost.name." + key] = text_of(name);
    reached = end;
    return true;
  });
  send_texts("tags", names);
  send_metrics(points);
  if (std::exchange(delivery_.sent, reached) != reached) journal_.record(delivery_);
  return has_all;
}

// A param cannot change, so it keeps its first value and a tag has the present one.
void Sender::send_settings(const json& settings) {
  Texts params;
  Texts tags;
  for (const auto& [name, value] : settings.items()) {
    const std::string key = key_for(name);
    const std::string tag = key_for("dshost.now." + name);
    const auto first = params_.find(key);
    if (first == params_.end()) {
      if (!value.is_null()) params[key] = text_of(value);
    } else if (first->second != text_of(value) || tags_.contains(tag)) {
      tags[tag] = text_of(value);
    }
  }
  send_texts("params", params);
  send_texts("tags", tags);
  params_.merge(params);
  tags_.merge(tags);
}

void Sender::send_texts(const char* kind, const Texts& texts) {
  for (auto next = texts.begin(); next != texts.end();) {
    json batch = json::array();
    for (; next != texts.end() && batch.size() < kTextsInBatch; ++next) {
      batch.push_back({{"key", next->first}, {"value", next->second}});
    }
    server_.post("runs/log-batch", {{"run_id", delivery_.mlflow_run}, {kind, batch}});
  }
}

// One row alone may be more than a batch.
void Sender::send_metrics(const json& points) {
  for (auto next = points.begin(); next != points.end();) {
    json batch = json::array();
    while (next != points.end() && batch.size() < kMetricsInBatch) batch.push_back(*next++);
    server_.post("runs/log-batch", {{"run_id", delivery_.mlflow_run}, {"metrics", batch}});
  }
}

// One at a time, and behind the metrics: an artifact store that fails holds up nothing else.
bool Sender::send_artifact() {
  std::optional<std::string> artifact;
  uint64_t reached = delivery_.artifacts_sent;
  const bool has_all = journal_.read(reached, [&](const json& record, uint64_t end) {
    if (record.contains("artifact")) artifact = record["artifact"];
    reached = end;
    return !artifact;
  });
  if (artifact) upload(*artifact);
  if (std::exchange(delivery_.artifacts_sent, reached) != reached) journal_.record(delivery_);
  if (artifact) fs::remove(journal_.pending(*artifact));
  return has_all;
}

void Sender::upload(const std::string& artifact) {
  constexpr long kTooLarge = 413;
  // One that was sent before, to a run that has since gone, may still be among the logger's files.
  fs::path file = journal_.pending(artifact);
  if (!fs::exists(file)) file = journal_.directory() / artifact;
  if (!fs::exists(file)) return;

  const auto root = proxied_path(artifact_uri_);
  if (!root) {
    if (std::exchange(has_warned_of_artifacts_, true)) return;
    return warn_("media is not sent: the experiment's artifacts do not pass through the server; " +
                 std::string("use a new experiment, on a server without --no-serve-artifacts"));
  }
  try {
    server_.put_artifact(*root + "/" + artifact, file);
  } catch (const Refusal& refusal) {
    if (refusal.status != kTooLarge) throw;
    warn_(artifact + " is not sent: it is too large for the server");
  }
}

}  // namespace dshost::mlflow
