// Stands behind dsh_run and dsh_directory, which show the run to plugins.
#pragma once

#include <dshost/directory.h>
#include <dshost/run.h>

#include <vector>

#include "core/job/job.hpp"
#include "core/run/metric_log.hpp"
#include "core/run/progress.hpp"
#include "core/run/requests.hpp"
#include "core/run/service.hpp"

namespace dshost {

class RunService {
 public:
  struct Uses {
    const Job& job;
    const Ranks& ranks;
    const Progress& progress;
    Requests& requests;
    const MetricLog& metric_log;
  };

  RunService(const Uses& uses, uint64_t seed);

  // `name` must last as long as the run.
  void set_device(const char* name) { run_.device = name; }

 private:
  using Table = Service<dsh_run, RunService>;

  [[nodiscard]] dsh_run make_table(uint64_t seed) const;
  void offer_directory();
  void log_metric(const char* name, double sum, double weight) const;
  void sum_over_ranks(double* values, uint64_t count) const;

  Uses uses_;
  Table run_;
  std::vector<dsh_declared_file> files_;
  std::vector<const dsh_declared_file*> file_pointers_;
  dsh_directory directory_{};
};

}  // namespace dshost
