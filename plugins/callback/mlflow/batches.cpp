#include "batches.hpp"

#include <array>
#include <utility>

#include "journal.hpp"
#include "names.hpp"

namespace dshost::mlflow {
namespace {

using nlohmann::json;

// MLflow takes 100, but only 1 MB, and JSON may write a byte as six.
constexpr size_t kTextsInBatch = 25;
// The limits that MLflow's releases have had for tags and params.
constexpr std::array<size_t, 3> kEarlierLengths{5000, 500, 250};

// A firewall answers 403 to contents that it dislikes. MLflow answers 500 to a text that its
// database cannot hold, but for anything else that means an outage.
std::optional<Refusal> refusal_of(const std::function<void()>& request, bool is_text = false) {
  try {
    request();
    return std::nullopt;
  } catch (const Refusal& refusal) {
    const std::set<long> about_contents{400, 403, 413, 415, 422};
    if (!about_contents.contains(refusal.status) && (!is_text || refusal.status != 500)) throw;
    return refusal;
  }
}

// What a server's rules look at: the key, and whether the value is NaN or infinite.
std::string likeness_of(const json& point) {
  const json& value = point["value"];
  return point["key"].get<std::string>() + "=" + (value.is_string() ? value.dump() : "");
}

template <class Send>
void in_parts(std::span<const json> items, size_t size, const Send& send) {
  for (size_t at = 0; at < items.size(); at += size) {
    send(items.subspan(at, std::min(size, items.size() - at)));
  }
}

}  // namespace

Batches::Batches(std::string run_id, Warn warn)
    : run_id_(std::move(run_id)), warn_(std::move(warn)) {}

void Batches::send_metrics(Server& server, std::span<const json> points) {
  in_parts(points, kMetricsInBatch, [&](auto batch) { send_some_metrics(server, batch); });
}

// A batch is refused as a whole, so halving it finds the cause.
void Batches::send_some_metrics(Server& server, std::span<const json> points) {
  std::vector<json> batch;
  for (const json& point : points) {
    if (!invalid_points_.contains(likeness_of(point))) batch.push_back(point);
  }
  if (batch.empty()) return;
  const Request request = logging(server, "metrics", batch);
  if (batch.size() > 1) {
    if (!refusal_of(request)) return;
    in_parts(batch, (batch.size() + 1) / 2, [&](auto half) { send_some_metrics(server, half); });
  } else if (const auto refusal = insist(server, request)) {
    if (refusal->code == "INVALID_PARAMETER_VALUE") invalid_points_.insert(likeness_of(batch[0]));
    leave_out("points of the metric " + batch[0]["key"].get<std::string>(), *refusal);
  }
}

Texts Batches::send_texts(Server& server, const char* kind, const Texts& texts) {
  std::vector<json> items;
  for (const auto& [key, text] : texts) items.push_back({{"key", key}, {"value", text}});
  Texts taken;
  in_parts(items, kTextsInBatch, [&](auto batch) { send_some_texts(server, kind, batch, taken); });
  return taken;
}

void Batches::send_some_texts(Server& server, const char* kind, std::span<const json> texts,
                              Texts& taken) {
  const Request request = logging(server, kind, std::vector(texts.begin(), texts.end()));
  if (!refusal_of(request, /*is_text=*/true)) {
    for (const json& item : texts) taken[item["key"]] = item["value"];
    return;
  }
  for (const json& item : texts) {
    if (const Text text = send_text(server, kind, item["key"], item["value"])) {
      taken[item["key"]] = *text;
    }
  }
}

Text Batches::send_text(Server& server, const char* kind, const std::string& key,
                        const std::string& text) {
  const std::string what = key + " among the " + kind;
  std::string part = text;
  const auto offer = [&] {
    const json item{{"key", key}, {"value", part}};
    return insist(server, logging(server, kind, json::array({item})), /*is_text=*/true);
  };
  auto refusal = offer();
  for (const size_t length : kEarlierLengths) {
    if (!refusal || part.size() <= length) continue;
    part = cut_to(text, length);
    refusal = offer();
  }
  if (refusal) {
    leave_out(what, *refusal);
    return std::nullopt;
  }
  if (part != text) {
    warn_once(what, "the server takes only the first " + std::to_string(part.size()) +
                        " bytes of " + what);
  }
  return part;
}

bool Batches::send_artifact(Server& server, const std::string& root, const std::string& path,
                            const std::filesystem::path& file) {
  const auto refusal = insist(server, [&] { server.put_artifact(root + "/" + path, file); });
  if (refusal) leave_out("artifacts in " + path.substr(0, path.rfind('/')), *refusal);
  return !refusal;
}

Batches::Request Batches::logging(Server& server, const char* kind, json items) const {
  return [&server, body = json{{"run_id", run_id_}, {kind, std::move(items)}}] {
    server.post("runs/log-batch", body);
  };
}

// A deleted run, an expired token and a locked database are refused in the same words as a bad
// record. So a record is to blame only if it is refused both before and after a write that works.
std::optional<Refusal> Batches::insist(Server& server, const Request& request, bool is_text) const {
  if (!refusal_of(request, is_text)) return std::nullopt;
  const json note{{"key", "dshost.last_refusal"}, {"value", std::to_string(now_ms())}};
  logging(server, "tags", json::array({note}))();
  return refusal_of(request, is_text);
}

void Batches::leave_out(const std::string& what, const Refusal& refusal) {
  has_left_out_ = true;
  warn_once(what, "leaving out " + what + ": " + refusal.what() +
                      "\nThe rest is sent, and `dshost-mlflow RUN_DIR` tries this again");
}

void Batches::warn_once(const std::string& subject, const std::string& text) {
  if (warned_of_.insert(subject).second) warn_(text);
}

}  // namespace dshost::mlflow
