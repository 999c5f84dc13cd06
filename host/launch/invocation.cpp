#include "host/launch/invocation.hpp"

#include <cstdlib>

#include "core/store/durable_file.hpp"
#include "host/base/host_files.hpp"
#include "host/base/signals.hpp"
#include "host/plan/plan_text.hpp"

namespace dshost::host {
namespace {

using nlohmann::json;

json variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? json(value) : json();
}

json describe_slurm_job(const Placement& placement) {
  const json id = variable("SLURM_JOB_ID");
  if (id.is_null()) return nullptr;
  return {{"id", placement.job_id.empty() ? id : json(placement.job_id)},
          {"user", variable("SLURM_JOB_USER")}};
}

// What started the job's other processes, unless dshost or the Trainer did that itself.
json find_starter(const CommandLine& line, const Placement& placement, bool is_script) {
  if (placement.process_count == 1) return nullptr;
  if (line.has("nodes")) return "--nodes";
  if (read_agent(std::getenv)) return "torchrun";
  if (is_started_by_mpirun(std::getenv)) return "mpirun";
  const json tasks = variable("SLURM_STEP_NUM_TASKS");
  if (!tasks.is_null() && tasks != "1") return "srun";
  return is_script && placement.is_single_node() ? json() : json("a launcher");
}

// A script may pass one of its own arguments on to a secret option.
void hide_secret(json& words, const std::string& secret) {
  for (json& word : words) {
    const std::string text = word;
    if (text != secret && !text.ends_with("=" + secret)) continue;
    word = text.substr(0, text.size() - secret.size()) + kHiddenSecret;
  }
}

}  // namespace

Invocation::Invocation(const Request& request, const Plan& plan, const RunDirectory& directory,
                       json script)
    : plan_(plan), directory_(directory) {
  const Placement& placement = plan.topology.placement;
  const bool is_script = !script.is_null();
  Names secrets;
  if (is_script) {
    const Names options = script.at("options");
    script["options"] = repeatable_flags(parse_command_line(options), plan, secrets);
  }
  for (const auto& [name, setting] : plan.settings.all()) {
    if (!setting.option.secret || setting.origin.empty() || setting.text.empty()) continue;
    if (is_script) {
      hide_secret(script["words"], setting.text);
    } else {
      secrets.push_back("--" + name);
    }
  }
  std::error_code deleted;
  record_ = {{"command", plan.command},
             {"holder", RunLock::own_name()},
             {"started_at", unix_now()},
             {"working_directory", std::filesystem::current_path(deleted).string()},
             {"run_directory", directory.name().string()},
             {"resume", plan.settings.text("resume")},
             {"ranks", plan.topology.world_size()},
             {"processes", placement.process_count},
             {"started_by", find_starter(request.line, placement, is_script)},
             {"slurm", describe_slurm_job(placement)},
             {"secret_options", secrets},
             {"script", std::move(script)}};
}

void Invocation::record_beginning() const { write(); }

void Invocation::record_end(const RankEnd& leader, int signal) {
  record_["planned_steps"] = leader.planned_steps;
  if (leader.exit_status == kExitSuspended)
    record_["stopped_because"] = explain_stop(leader, signal);
  write();
  record_.erase("stopped_because");
}

// Empty if a plugin asked for the stop, or another node did.
std::string Invocation::explain_stop(const RankEnd& leader, int signal) const {
  const Settings& settings = plan_.settings;
  if (settings["stop-at-step"] == Value(leader.step)) return "it reached --stop-at-step";
  if (signal != 0) return "it received " + describe_signal(signal);
  const auto* limit = std::get_if<double>(&settings["max-time"]);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started_;
  return limit != nullptr && elapsed.count() >= *limit ? "it reached --max-time" : "";
}

void Invocation::write() const {
  if (plan_.topology.placement.process != 0) return;
  try {
    store::replace_file(directory_.logs() / kInvocationFile,
                        record_.dump(2, ' ', false, json::error_handler_t::replace) + "\n");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // On a full disk, the writes that matter report it.
  }
}

}  // namespace dshost::host
