// What two runs left behind, side by side.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "host/base/text.hpp"

namespace dshost::host::check {

// A run's metrics by step and name, as metrics.jsonl spells them. Timings are left out.
using History = std::map<std::pair<int64_t, std::string>, std::string>;
History read_history(const std::filesystem::path& run);

// Checkpoints by step.
std::map<int64_t, std::filesystem::path> checkpoints_of(const std::filesystem::path& run);

// Lines for a message, from the earliest step at which each part differs.
struct Differences {
  Names state;  // of the plugin whose options have this scope
  Names rest;   // metrics, weights, the optimizer's state, ...
};
Differences compare_runs(const std::filesystem::path& first, const std::filesystem::path& second,
                         const std::string& scope, const Names& ignored);

// The keys that the plugin has in the run's last checkpoint.
Names state_keys(const std::filesystem::path& run, const std::string& scope);

}  // namespace dshost::host::check
