// What a run's `checkpoints/best` points at.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace dshost::progress {

struct Best {
  std::filesystem::path path;
  int64_t step = 0;
  std::map<std::string, double> metrics;  // none if its manifest cannot be read
};

std::optional<Best> find_best(const std::filesystem::path& run_directory);

}  // namespace dshost::progress
