#include "sender.hpp"

#include <cstdlib>
#include <utility>

#include "names.hpp"

namespace dshost::mlflow {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr size_t kLongestText = 6000;
constexpr const char* kRunTag = "dshost.run_id";

Texts read_texts(const json& list) {
  Texts texts;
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
      warn_(std::move(warn)) {
  // It is kept, so that a command in another shell does not send the run to the default one.
  if (std::getenv("MLFLOW_WORKSPACE") != nullptr) {
    delivery_.workspace = line_in_environment("MLFLOW_WORKSPACE").value_or("");
    journal_.record(delivery_);
  }
  server_.use_workspace(delivery_.workspace);
}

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
    delivery_.start_over();
    journal_.record(delivery_);
  }
  status_ = info.value("status", "");
  artifact_uri_ = info.value("artifact_uri", "");
  params_ = read_texts(run.value("/data/params"_json_pointer, json::array()));
  tags_ = read_texts(run.value("/data/tags"_json_pointer, json::array()));
  known_ = KnownPoints(run);
  if (batches_ && batches_->run_id() == delivery_.mlflow_run) return;
  batches_.emplace(delivery_.mlflow_run, warn_);
  inform_("logging to " + server_.address() + "/#/experiments/" + experiment + "/runs/" +
          delivery_.mlflow_run + (delivery_.workspace.empty() ? "" : "?workspace=") +
          delivery_.workspace);
}

// A deleted experiment keeps its name and takes no runs. To restore it would bring back every run
// that was deleted with it.
std::string Sender::find_experiment() {
  json experiment =
      delivery_.experiment_id.empty()
          ? find_or_make_experiment(delivery_.experiment)
          : server_.get("experiments/get", {{"experiment_id", delivery_.experiment_id}})
                .at("experiment");
  const std::string asked = experiment.at("name");
  std::string name = asked;
  for (int number = 2; experiment.value("lifecycle_stage", "") == "deleted"; ++number) {
    name = asked + " (" + std::to_string(number) + ")";
    experiment = find_or_make_experiment(name);
  }
  if (name != asked && std::exchange(announced_experiment_, name) != name) {
    warn_("the experiment '" + asked + "' was deleted, so this run goes to '" + name + "'");
  }
  return experiment.at("experiment_id");
}

json Sender::find_or_make_experiment(const std::string& name) {
  const auto find = [&] {
    return server_.get("experiments/get-by-name", {{"experiment_name", name}}).at("experiment");
  };
  try {
    return find();
  } catch (const Refusal& refusal) {
    if (refusal.status != 404) throw;
  }
  try {
    server_.post("experiments/create", {{"name", name}});
  } catch (const Refusal& refusal) {
    // Runs that start together race to make it.
    if (refusal.code != "RESOURCE_ALREADY_EXISTS") throw;
  }
  return find();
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
  std::vector<json> points;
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
  batches_->send_texts(server_, "tags", names);
  batches_->send_metrics(server_, points);
  note_sent(delivery_.sent, reached);
  return has_all;
}

// A param cannot change, and may have been shortened. Where it differs, a tag has the present
// value.
void Sender::send_settings(const json& settings) {
  Texts params;
  for (const auto& [name, value] : settings.items()) {
    const std::string key = key_for(name);
    if (!params_.contains(key) && !value.is_null()) params[key] = text_of(value);
  }
  params_.merge(batches_->send_texts(server_, "params", params));

  Texts tags;
  for (const auto& [name, value] : settings.items()) {
    const std::string tag = key_for("dshost.now." + name);
    const auto param = params_.find(key_for(name));
    if (param != params_.end() && (param->second != text_of(value) || tags_.contains(tag))) {
      tags[tag] = text_of(value);
    }
  }
  tags_.merge(batches_->send_texts(server_, "tags", tags));
}

void Sender::note_sent(uint64_t& count, uint64_t reached) {
  delivery_.has_gaps |= batches_->has_left_out();
  if (std::exchange(count, reached) != reached) journal_.record(delivery_);
}

// One at a time, and behind the metrics: an artifact store that fails holds up nothing else.
bool Sender::send_artifact() {
  Text artifact;
  uint64_t before = delivery_.artifacts_sent;
  uint64_t reached = before;
  const bool has_all = journal_.read(reached, [&](const json& record, uint64_t end) {
    if (record.contains("artifact")) artifact = record["artifact"];
    before = std::exchange(reached, end);
    return !artifact;
  });
  // An upload that keeps failing must not have the journal searched again each time.
  if (artifact) note_sent(delivery_.artifacts_sent, before);
  const bool is_settled = artifact && upload(*artifact);
  note_sent(delivery_.artifacts_sent, reached);
  if (is_settled) fs::remove(journal_.pending(*artifact));
  return has_all;
}

// Returns false if it is worth keeping for another try.
bool Sender::upload(const std::string& artifact) {
  // One that was sent before, to a run that has since gone, may still be among the logger's files.
  fs::path file = journal_.pending(artifact);
  if (!fs::exists(file)) file = journal_.directory() / artifact;
  if (!fs::exists(file)) return true;

  const auto root = proxied_path(artifact_uri_);
  if (root) return batches_->send_artifact(server_, *root, artifact, file);
  if (!std::exchange(has_warned_of_artifacts_, true)) {
    warn_(
        "media is not sent: the experiment's artifacts do not pass through the server; "
        "use a new experiment, on a server without --no-serve-artifacts");
  }
  return true;
}

}  // namespace dshost::mlflow
