// Counts the starts of a job that made no step. Such a start saves no checkpoint, so the count has
// a file of its own.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

namespace slurm {

// Adds one, and returns how many starts of this job have begun and ended at this step.
inline int64_t count_idle_attempt(const std::filesystem::path& directory, const std::string& job,
                                  int64_t step) {
  const std::filesystem::path path = directory / ".slurm-idle";
  std::string earlier_job;
  int64_t earlier_step = 0;
  int32_t earlier_count = 0;
  std::ifstream(path) >> earlier_job >> earlier_step >> earlier_count;
  const int64_t count = earlier_job == job && earlier_step == step ? earlier_count + int64_t{1} : 1;

  std::ofstream file(path);
  file << job << ' ' << step << ' ' << count << '\n';
  file.close();
  if (!file) throw std::runtime_error("cannot write " + path.string());
  return count;
}

}  // namespace slurm
