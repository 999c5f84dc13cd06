#include "host/plan/earlier_run.hpp"

#include <dshost/sdk/run_layout.hpp>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/job/resume_from.hpp"
#include "core/store/durable_file.hpp"
#include "core/store/layout.hpp"
#include "host/base/host_files.hpp"
#include "host/base/json_file.hpp"
#include "host/config/config_file.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// Secrets may be renewed between two starts, and have no place in a file.
std::string hash_of(const CommandLine& line, const Plan& plan) {
  Names words = line.operands;
  for (const Flag& flag : line.flags) {
    const Setting* setting = plan.settings.find(flag.name);
    if (setting != nullptr && (setting->option.secret || setting->option.transient)) continue;
    if (flag.name != "rendezvous") words.push_back(flag.name + "=" + flag.value.value_or(""));
  }
  return hash_text(join(words, "\n"));
}

std::string job_of(const fs::path& directory) {
  const std::string name = directory.filename();
  return name.substr(0, name.rfind('-'));
}

// One without a checkpoint has nothing to lose, and its settings may be why it failed.
bool can_go_on(const fs::path& directory) {
  const json summary = read_object(directory / kSummaryFile);
  return !store::find_steps(directory / kCheckpointsFolder).empty() &&
         !(summary.contains("status") && summary["status"] == "finished");
}

// A later release may have more settings, which changes the hash in a directory's name.
bool has_the_settings_of(const Plan& plan, const fs::path& directory) {
  const json recorded = read_object(directory / kConfigFile);
  const json result = json::parse(plan.settings.result_json());
  bool lacks_one = false;
  for (const auto& [name, value] : result.items()) {
    if (plan.settings.find(name) == nullptr) continue;
    lacks_one |= !recorded.contains(name);
    if (recorded.contains(name) && recorded[name] != value) return false;
  }
  return !recorded.empty() && lacks_one;
}

}  // namespace

EarlierRun::EarlierRun(const Request& request, const Plan& draft, const Placement& placement,
                       bool has_agent)
    : request_(request),
      command_(hash_of(request.line, draft)),
      attempt_(placement.restarts),
      is_sole_command_(has_agent),
      leads_(placement.process == 0) {
  if (request.line.is_fit()) intended_ = job_directory(draft, placement);
  if (intended_.empty() || holds_a_run(intended_)) return;
  std::vector<fs::path> others;
  std::error_code unreadable;
  for (const fs::path& other : fs::directory_iterator(intended_.parent_path(), unreadable)) {
    if (other != intended_ && job_of(other) == job_of(intended_)) others.push_back(other);
  }
  const std::optional<fs::path> own = find_by_trace(others);
  std::erase_if(others, std::not_fn(can_go_on));
  const auto older = std::ranges::find_if(
      others, [&](const fs::path& other) { return has_the_settings_of(draft, other); });
  const bool is_restart = attempt_ > 0;
  if (older != others.end()) {
    request_.layers.add_file({.source = Source::kFile, .assignments = {{"run-dir", *older}}});
  } else if (own && can_go_on(*own) &&
             (is_restart || !ResumeFrom(draft.settings.text("resume")).is_never())) {
    go_on_in(*own);
  } else if (is_restart && leads_ && !others.empty()) {
    // No error, since a job's script may hold several runs.
    warnings_.push_back(
        "this restarted job begins a new run, since its unfinished one has other settings; "
        "--config " +
        shell_quote((others.front() / kConfigFile).string()) +
        ", with no other options, resumes the unfinished one");
  }
}

std::optional<fs::path> EarlierRun::find_by_trace(const std::vector<fs::path>& others) const {
  std::optional<fs::path> found;
  for (const fs::path& other : others) {
    std::string command;
    int attempt = 0;
    std::string intended;
    std::ifstream(other / kCommandFile) >> command >> attempt >> intended;
    if (command != command_) continue;
    // Process 0 of this very start may have left its trace already.
    const bool is_from_before =
        is_sole_command_ || attempt < attempt_ || intended == intended_.filename();
    // A script that gives one command several configurations means several runs.
    if (!is_from_before || found) return std::nullopt;
    found = other;
  }
  return found;
}

void EarlierRun::go_on_in(const fs::path& directory) {
  Layer recorded = read_config(directory / kConfigFile);
  // These follow the nodes that the job has now.
  std::erase_if(recorded.assignments, [](const Assignment& each) {
    return contains({"devices", "threads", "run-dir"}, each.key);
  });
  recorded.assignments.push_back({"run-dir", directory});
  request_.layers.add_file(std::move(recorded));
  request_.line.flags.push_back(
      {.name = "config", .value = directory / kConfigFile, .took_next_word = true});
  warnings_.push_back(
      "this command's settings have changed since it began its run in " + directory.string() +
      "; the run goes on with the settings that it recorded. For a new run, pass --run-dir");
}

void EarlierRun::leave_trace(const fs::path& directory) const {
  if (intended_.empty() || !leads_) return;
  store::replace_file(directory / kCommandFile,
                      join({command_, std::to_string(attempt_), intended_.filename()}, " ") + "\n");
}

}  // namespace dshost::host
