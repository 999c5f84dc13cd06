#include "host/earlier_run.hpp"

#include <xxhash.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "core/store/durable_file.hpp"
#include "core/store/run_files.hpp"
#include "host/config_file.hpp"
#include "host/run_directory.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

// Secrets may be renewed between two starts, and have no place in a file.
std::string hash_of(const CommandLine& line, const Plan& plan) {
  Names words = line.operands;
  for (const Flag& flag : line.flags) {
    const Setting* setting = plan.settings.find(flag.name);
    if (setting != nullptr && (setting->option.secret || setting->option.transient)) continue;
    if (flag.name != "rendezvous") words.push_back(flag.name + "=" + flag.value.value_or(""));
  }
  const std::string text = join(words, "\n");
  return std::to_string(XXH3_64bits(text.data(), text.size()));
}

std::string job_of(const fs::path& directory) {
  const std::string name = directory.filename();
  return name.substr(0, name.rfind('-'));
}

bool is_unfinished(const fs::path& directory) {
  const auto summary = nlohmann::json::parse(std::ifstream(directory / kSummaryFile), nullptr,
                                             /*allow_exceptions=*/false);
  std::error_code unreadable;
  return fs::exists(directory / kConfigFile, unreadable) &&
         !(summary.contains("status") && summary["status"] == "finished");
}

}  // namespace

EarlierRun::EarlierRun(const Request& request, const Plan& plan)
    : command_(hash_of(request.line, plan)),
      attempt_(plan.topology.placement.restarts),
      is_sole_command_(!plan.agents.empty()),
      leads_(plan.topology.placement.process == 0) {
  if (plan.command == "fit" && !is_set(plan.settings["run-dir"]) &&
      !plan.topology.placement.job_id.empty() && request.line.has("config")) {
    intended_ = intended_run_directory(plan);
  }
}

std::optional<fs::path> EarlierRun::find() const {
  if (intended_.empty() || holds_a_run(intended_)) return std::nullopt;
  std::optional<fs::path> found;
  std::error_code unreadable;
  for (const fs::path& other : fs::directory_iterator(intended_.parent_path(), unreadable)) {
    if (other == intended_ || job_of(other) != job_of(intended_)) continue;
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
  return found && is_unfinished(*found) ? found : std::nullopt;
}

std::optional<Request> EarlierRun::resume(const Request& request, Names& warnings) const {
  const std::optional<fs::path> directory = find();
  if (!directory) return std::nullopt;
  Layer recorded = read_config(*directory / kConfigFile);
  // These follow the nodes that the job has now.
  std::erase_if(recorded.assignments, [](const Assignment& each) {
    return contains({"devices", "threads", "run-dir"}, each.key);
  });
  recorded.assignments.push_back({"run-dir", *directory});

  Request amended = request;
  amended.layers.add_file(std::move(recorded));
  amended.line.flags.push_back(
      {.name = "config", .value = *directory / kConfigFile, .took_next_word = true});
  warnings.push_back("a config file has changed since this job began its run in " +
                     directory->string() + "; the run goes on with the settings that it recorded");
  return amended;
}

void EarlierRun::leave_trace(const fs::path& directory) const {
  if (intended_.empty() || !leads_) return;
  store::replace_file(directory / kCommandFile,
                      join({command_, std::to_string(attempt_), intended_.filename()}, " ") + "\n");
}

}  // namespace dshost::host
