#include "core/run/run_service.hpp"

namespace dshost {

RunService::RunService(const Uses& uses, uint64_t seed)
    : uses_(uses), run_(*this, uses.ranks.host(), make_table(seed)) {
  run_.offer(*uses.job.services, DSH_RUN);
  offer_directory();
}

dsh_run RunService::make_table(uint64_t seed) const {
  const Job& job = uses_.job;
  return {.size = DSH_RUN_SIZE,
          .command = job.command,
          .rank = job.rank,
          .world_size = job.world_size,
          .local_rank = job.local_rank,
          .local_size = job.local_size,
          .seed = seed,
          .directory = job.output_name.c_str(),
          .progress = &uses_.progress.published,
          .request = [](const dsh_run* run, uint32_t bits,
                        int32_t from) { Table::owner(run).uses_.requests.add(bits, from); },
          .log_metric = Table::serve<&RunService::log_metric>,
          .last_metric =
              [](const dsh_run* run, const char* name, double* value) {
                const Row& metrics = Table::owner(run).uses_.progress.state.last_metrics;
                const auto found = metrics.find(name);
                if (found == metrics.end()) return 0;
                *value = found->second;
                return 1;
              },
          .sum_over_ranks = Table::serve<&RunService::sum_over_ranks>,
          .stop_signal =
              [](const dsh_run* run) { return Table::owner(run).uses_.job.stop_signal->load(); }};
}

void RunService::offer_directory() {
  const Job& job = uses_.job;
  for (const DeclaredFile& file : job.declared_files) {
    files_.push_back({.size = DSH_DECLARED_FILE_SIZE,
                      .kind = file.kind,
                      .path = file.path.c_str(),
                      .index = file.index.empty() ? nullptr : file.index.c_str()});
  }
  for (const dsh_declared_file& file : files_) file_pointers_.push_back(&file);
  directory_ = {.size = DSH_DIRECTORY_SIZE,
                .output = job.output_dir.c_str(),
                .run = job.run_dir.c_str(),
                .file_count = files_.size(),
                .files = file_pointers_.data()};
  (*job.services)[DSH_DIRECTORY] = &directory_;
}

void RunService::log_metric(const char* name, double sum, double weight) const {
  uses_.metric_log.add(name, sum, weight);
}

void RunService::sum_over_ranks(double* values, uint64_t count) const {
  uses_.ranks.sum({values, count});
}

}  // namespace dshost
