#include "known_points.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace dshost::mlflow {
namespace {

using nlohmann::json;

// A database keeps infinity as the largest number.
bool is_same(double a, double b) {
  return (std::isnan(a) && std::isnan(b)) ||
         std::clamp(a, -DBL_MAX, DBL_MAX) == std::clamp(b, -DBL_MAX, DBL_MAX);
}

}  // namespace

KnownPoints::KnownPoints(const json& run) : run_id_(run.at("info").at("run_id")) {
  for (const json& latest : run.value("/data/metrics"_json_pointer, json::array())) {
    series_[latest.at("key")].last_step = to_integer(latest.value("step", json(0)));
  }
}

bool KnownPoints::holds(Server& server, const std::string& key, int64_t step, double value) {
  const auto found = series_.find(key);
  if (found == series_.end()) return false;
  Series& series = found->second;
  if (step > series.last_step) {
    series.points.reset();
    return false;
  }
  if (!series.points) series.points = fetch(server, key, step);
  const auto [first, last] = series.points->equal_range(step);
  // Timings differ between equal runs.
  return std::any_of(first, last, [&](const auto& point) {
    return key.starts_with("time/") || is_same(point.second, value);
  });
}

std::multimap<int64_t, double> KnownPoints::fetch(Server& server, const std::string& key,
                                                  int64_t from) const {
  std::multimap<int64_t, double> points;
  std::map<std::string, std::string> query{
      {"run_id", run_id_}, {"metric_key", key}, {"max_results", "25000"}};
  do {
    const json page = server.get("metrics/get-history", query);
    for (const json& point : page.value("metrics", json::array())) {
      const int64_t step = to_integer(point.value("step", json(0)));
      if (step >= from) points.emplace(step, to_real(point.value("value", json(0))));
    }
    query["page_token"] = page.value("next_page_token", "");
  } while (!query["page_token"].empty());
  return points;
}

}  // namespace dshost::mlflow
