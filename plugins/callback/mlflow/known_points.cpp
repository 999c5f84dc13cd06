#include "known_points.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace dshost::mlflow {
namespace {

using nlohmann::json;

// MLflow gives only a sample of a range with more points than this or, in some releases, more
// steps.
constexpr size_t kPointsInRange = 2500;
constexpr int64_t kSurelyNoSample = 2000;

int64_t step_of(const json& point) { return to_integer(point.value("step", json(0))); }

// A database keeps infinity as the largest number.
bool is_same(double a, double b) {
  return (std::isnan(a) && std::isnan(b)) ||
         std::clamp(a, -DBL_MAX, DBL_MAX) == std::clamp(b, -DBL_MAX, DBL_MAX);
}

}  // namespace

KnownPoints::KnownPoints(const json& run) : run_id_(run.at("info").at("run_id")) {
  for (const json& latest : run.value("/data/metrics"_json_pointer, json::array())) {
    series_[latest.at("key")].last_step = step_of(latest);
  }
}

bool KnownPoints::holds(Server& server, const std::string& key, int64_t step, double value) {
  const auto found = series_.find(key);
  if (found == series_.end()) return false;
  Series& series = found->second;
  if (step > series.last_step) {
    series.points.clear();
    series.fetched_through = -1;
    return false;
  }
  if (step > series.fetched_through) fetch_from(server, key, step, series);
  const auto [first, last] = series.points.equal_range(step);
  // Timings differ between equal runs.
  return std::any_of(first, last, [&](const auto& point) {
    return key.starts_with("time/") || is_same(point.second, value);
  });
}

void KnownPoints::fetch_from(Server& server, const std::string& key, int64_t step,
                             Series& series) const {
  json points;
  int64_t last = 0;
  try {
    for (int64_t steps = kSurelyNoSample; steps > 0; steps /= 2) {
      last = std::min(step + steps - 1, series.last_step);
      points = server
                   .get("metrics/get-history-bulk-interval",
                        {{"run_ids", run_id_},
                         {"metric_key", key},
                         {"start_step", std::to_string(step)},
                         {"end_step", std::to_string(last)},
                         {"max_results", std::to_string(kPointsInRange)}})
                   .value("metrics", json::array());
      if (std::ssize(points) <= kSurelyNoSample) break;
    }
  } catch (const Refusal&) {
    // An older server, or a gateway, may not offer that call.
    points = fetch_by_pages(server, key, step);
    last = series.last_step;
  }
  series.points.clear();
  series.fetched_through = last;
  for (const json& point : points) {
    series.points.emplace(step_of(point), to_real(point.value("value", json(0))));
  }
}

json KnownPoints::fetch_by_pages(Server& server, const std::string& key, int64_t from) const {
  json points = json::array();
  std::map<std::string, std::string> query{
      {"run_id", run_id_}, {"metric_key", key}, {"max_results", "25000"}};
  do {
    const json page = server.get("metrics/get-history", query);
    for (const json& point : page.value("metrics", json::array())) {
      if (step_of(point) >= from) points.push_back(point);
    }
    query["page_token"] = page.value("next_page_token", "");
  } while (!query["page_token"].empty());
  return points;
}

}  // namespace dshost::mlflow
