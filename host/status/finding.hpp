// Tells the directories of runs and searches from other folders.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace dshost::host::status {

// Of dshost-tune.
inline constexpr const char* kSearchFile = "search.json";
inline constexpr const char* kTrialFile = "trial.json";
inline constexpr const char* kTrialsFolder = "trials";

bool is_search(const std::filesystem::path& directory);

// The runs in `root` and below it, sorted. It warns of folders that it cannot read.
std::vector<std::filesystem::path> find_runs(const std::filesystem::path& root);

// Throws a UsageError unless `given` is a run's directory.
std::filesystem::path require_run(const std::string& given);
std::filesystem::path require_folder(const std::string& given);

}  // namespace dshost::host::status
