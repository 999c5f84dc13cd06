#include "host/status/finding.hpp"

#include <dshost/sdk/run_layout.hpp>

#include "host/base/error.hpp"
#include "host/base/log.hpp"
#include "host/config/command_line.hpp"
#include "host/status/display.hpp"
#include "host/status/history.hpp"

namespace dshost::host::status {
namespace {

namespace fs = std::filesystem;

struct Listing {
  explicit Listing(const fs::path& directory) {
    for (fs::directory_iterator entry(directory, error);
         !error && entry != fs::directory_iterator(); entry.increment(error)) {
      const std::string name = entry->path().filename();
      std::error_code broken;
      if (!entry->is_directory(broken)) {
        files.push_back(name);
      } else {
        (entry->is_symlink(broken) ? links : folders).push_back(name);
      }
    }
  }

  // A copy made with `*` has lost the hidden files, and other programs write a config.json too.
  [[nodiscard]] bool is_run(const fs::path& directory) const {
    const auto has = [&](const char* name) { return contains(files, name); };
    return has(kRunIdFile) || has(kEvaluationMark) || (has(kLockFile) && has_logs()) ||
           (has(kTrialFile) && is_search(directory / ".." / "..")) ||
           (has(kHistoryFile) && member(object_in(directory / kSummaryFile), "step").is_number()) ||
           (has(kConfigFile) && object_in(directory / kConfigFile).contains("run-dir"));
  }

  Names files;
  Names folders;
  Names links;  // to folders
  std::error_code error;

 private:
  static constexpr const char* kEvaluationMark = ".evaluation";

  [[nodiscard]] bool has_logs() const { return contains(folders, kLogsFolder); }
  static json object_in(const fs::path& path) { return InputFile(path).object().value_or(json()); }
};

bool is_part_of_a_run(const std::string& folder) {
  static const Names kParts{kCheckpointsFolder, kLogsFolder, "media", "tensorboard", "rerun"};
  return contains(kParts, folder) || contains(run_commands(), folder);
}

void gather(const fs::path& directory, std::vector<fs::path>& runs) {
  const Listing listing(directory);
  if (listing.error && listing.error != std::errc::no_such_file_or_directory) {
    report(DSH_LOG_WARNING,
           printable("cannot read " + directory.string() + ": " + listing.error.message()));
  }
  const bool is_run = listing.is_run(directory);
  if (is_run) runs.push_back(directory);
  const auto may_hold_runs = [&](const std::string& name) {
    return !name.starts_with('.') && name != kSetAsideFolder && !(is_run && is_part_of_a_run(name));
  };
  for (const std::string& name : listing.folders) {
    if (may_hold_runs(name)) gather(directory / name, runs);
  }
  // A link may lead in a circle, so it counts only if it leads straight to a run.
  for (const std::string& name : listing.links) {
    const fs::path link = directory / name;
    if (may_hold_runs(name) && Listing(link).is_run(link)) runs.push_back(link);
  }
}

}  // namespace

bool is_search(const fs::path& directory) {
  std::error_code absent;
  return fs::exists(directory / kSearchFile, absent) &&
         fs::is_directory(directory / kTrialsFolder, absent);
}

std::vector<fs::path> find_runs(const fs::path& root) {
  std::vector<fs::path> runs;
  gather(root, runs);
  std::ranges::sort(runs);
  return runs;
}

fs::path require_folder(const std::string& given) {
  std::error_code error;
  const fs::directory_iterator entries(given, error);
  if (error) {
    throw UsageError("cannot read the folder " + printable(quote(given)) + ": " + error.message());
  }
  const fs::path path = given;
  return path.has_filename() || !path.has_relative_path() ? path : path.parent_path();
}

fs::path require_run(const std::string& given) {
  fs::path directory = require_folder(given);
  if (Listing(directory).is_run(directory)) return directory;
  throw UsageError(printable(quote(given)) + " is not a run directory; `dshost runs " +
                   shell_word(given) + "` lists the runs below it");
}

}  // namespace dshost::host::status
