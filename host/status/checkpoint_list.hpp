// A run's checkpoints, by their manifests alone. Unlike store::Checkpoint this takes no reader's
// lock, which would make a live run keep a checkpoint that it wants to delete.
#pragma once

#include "host/status/history.hpp"

namespace dshost::host::status {

struct ListedCheckpoint {
  std::filesystem::path path;
  int64_t step = 0;
  double saved_at = 0;
  uint64_t bytes = 0;
  bool is_best = false;
  bool can_resume = false;
  std::string fault;  // empty if its manifest is sound and its files have their sizes
  Metrics metrics;
  json conditions;
};

// Oldest first.
std::vector<ListedCheckpoint> list_checkpoints(const std::filesystem::path& run,
                                               size_t newest_few = SIZE_MAX);

}  // namespace dshost::host::status
