// The points that an MLflow run held when this process reached it. A run that resumes logs some
// again, as may a request whose answer was lost, and MLflow cannot delete or replace a point.
#pragma once

#include <map>
#include <string>

#include "server.hpp"

namespace dshost::mlflow {

class KnownPoints {
 public:
  KnownPoints() = default;
  // `run` is as the server describes it.
  explicit KnownPoints(const nlohmann::json& run);

  // Ask in order of step. Only the steps that come again are fetched.
  bool holds(Server& server, const std::string& key, int64_t step, double value);

 private:
  struct Series {
    int64_t last_step = 0;
    std::multimap<int64_t, double> points;
    int64_t fetched_through = -1;
  };

  void fetch_from(Server& server, const std::string& key, int64_t step, Series& series) const;
  [[nodiscard]] nlohmann::json fetch_by_pages(Server& server, const std::string& key,
                                              int64_t from) const;

  std::string run_id_;
  std::map<std::string, Series> series_;
};

}  // namespace dshost::mlflow
