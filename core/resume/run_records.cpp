#include "core/resume/run_records.hpp"

#include <dshost/directory.h>
#include <dshost/run.h>
#include <fnmatch.h>

#include <dshost/sdk/checkpoint_link.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <fstream>
#include <random>
#include <sstream>

#include "core/store/durable_file.hpp"
#include "core/store/layout.hpp"

namespace dshost {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

std::string read_text(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

bool has_content(const fs::path& path) { return fs::exists(path) && !fs::is_empty(path); }

std::string make_run_id() {
  std::random_device entropy;
  std::ostringstream id;
  id << std::hex << entropy() << entropy() << entropy() << entropy();
  return id.str();
}

void copy_durably(const fs::path& folder, const fs::path& target) {
  fs::copy(folder, target, fs::copy_options::recursive);
  for (const auto& entry : fs::recursive_directory_iterator(target)) store::sync_path(entry.path());
  store::sync_path(target);
}

bool is_the_plugins(const DeclaredFile& file, const fs::path& folder) {
  std::error_code absent;
  if (file.sign.find('*') == std::string::npos) return fs::exists(folder / file.sign, absent);
  return std::ranges::any_of(
      fs::recursive_directory_iterator(folder / file.path,
                                       fs::directory_options::skip_permission_denied, absent),
      [&](const fs::path& path) {
        return ::fnmatch(file.sign.c_str(), path.lexically_relative(folder).c_str(), 0) == 0;
      });
}

store::Checkpoint open_verified(const fs::path& path) {
  if (!fs::is_directory(follow_checkpoint_link(path))) {
    throw UsageError("--resume: there is no checkpoint at " + path.string() +
                     (fs::exists(path) ? "; for a file of weights, use --init-from" : ""));
  }
  store::Checkpoint checkpoint(path);
  checkpoint.verify();
  return checkpoint;
}

json read_summary(const fs::path& folder) {
  return json::parse(read_text(folder / kSummaryFile), nullptr, /*allow_exceptions=*/false);
}

}  // namespace

fs::path unused_path(const fs::path& folder, const std::string& stem) {
  fs::create_directories(folder);
  for (int number = 1;; ++number) {
    fs::path path = folder / (stem + "-" + std::to_string(number));
    if (!fs::exists(path)) return path;
  }
}

RunRecords::RunRecords(const Job& job)
    : job_(&job), host_(job.host), path_(job.run_dir), store_(path_ / kCheckpointsFolder) {}

// Plugins cut their files back at a start, so those go with the run whether they are loaded or not.
RunRecords::Names RunRecords::files_in(const fs::path& folder, Names own) const {
  for (const DeclaredFile& file : job_->declared_files) {
    if (file.kind != DSH_FILE_OUTBOX && is_the_plugins(file, folder)) own.push_back(file.path);
  }
  std::erase_if(own, [&](const std::string& name) { return !fs::exists(folder / name); });
  return own;
}

RunRecords::Names RunRecords::files_of_training() const {
  return files_in(path_, {kSummaryFile, kCheckpointsFolder, kModelFile, kConfigFile});
}

std::optional<json> RunRecords::finished_summary() const {
  json summary = read_summary(path_);
  if (!summary.contains("conditions") || summary["status"] != "finished") return std::nullopt;
  return summary;
}

std::optional<json> RunRecords::complete_summary(const Limits& limits) const {
  std::optional<json> summary = finished_summary();
  if (!summary || summary->at("stopped_early") == true) return summary;
  return limits.reached(summary->at("step"), summary->at("epoch")) ? summary : std::nullopt;
}

std::optional<int64_t> RunRecords::last_step_begun() const {
  const json summary = read_summary(path_);
  if (!summary.contains("step") || !summary.contains("status")) return std::nullopt;
  return summary["step"].get<int64_t>() + (summary["status"] == "failed" ? 1 : 0);
}

std::optional<store::Checkpoint> RunRecords::find_checkpoint(const ResumeFrom& resume) const {
  if (resume.is_never()) return std::nullopt;
  if (resume.is_auto()) {
    return store_.newest_resumable([&](const std::string& text) { host_.warn(text); });
  }
  fs::path path = resume.path_in(path_);
  if (fs::exists(path / kCheckpointsFolder)) path /= fs::path(kCheckpointsFolder) / kLastLink;
  return store::read_beside_live_run(path, [&] { return open_verified(path); });
}

std::optional<store::Checkpoint> RunRecords::newest_checkpoint() const {
  return store_.newest([&](const std::string& text) { host_.warn(text); });
}

json RunRecords::recorded_setting(const char* name) const {
  const json config =
      json::parse(read_text(path_ / kConfigFile), nullptr, /*allow_exceptions=*/false);
  return config.contains(name) ? config[name] : json();
}

bool RunRecords::holds(const store::Checkpoint& checkpoint) const {
  std::error_code missing;
  return fs::equivalent(checkpoint.path(), store_.path_of(checkpoint.info().step), missing);
}

bool RunRecords::is_empty() const {
  return std::ranges::none_of(files_of_training(),
                              [&](const std::string& name) { return has_content(path_ / name); });
}

// The same command, dead before its first checkpoint: starting again makes all of it anew.
bool RunRecords::holds_only_an_earlier_attempt() const {
  return !has_content(path_ / kCheckpointsFolder) && !fs::exists(path_ / kModelFile) &&
         read_text(path_ / kConfigFile) == settings_text();
}

std::string RunRecords::claim_for_training(const store::Checkpoint* checkpoint) const {
  if (checkpoint != nullptr && holds(*checkpoint)) {
    set_aside_future(checkpoint->info().step);
  } else {
    // First the copy, since the checkpoint may lie among what is about to be set aside.
    const fs::path incoming = path_ / ".incoming";
    fs::remove_all(incoming);
    if (checkpoint != nullptr) copy_durably(checkpoint->path(), incoming);
    if (!is_empty() && (checkpoint != nullptr || !holds_only_an_earlier_attempt())) set_aside_run();
    if (checkpoint != nullptr) {
      fs::create_directories(path_ / kCheckpointsFolder);
      fs::rename(incoming, store_.path_of(checkpoint->info().step));
      store_.link(kLastLink, checkpoint->info().step);
    }
  }
  std::string run_id = read_text(path_ / kRunIdFile);
  if (run_id.empty()) store::replace_file(path_ / kRunIdFile, run_id = make_run_id());
  begin();
  return run_id;
}

double RunRecords::claimed_at() const {
  return unix_seconds(std::chrono::file_clock::to_sys(fs::last_write_time(path_ / kRunIdFile)));
}

void RunRecords::claim_for_evaluation() const {
  const fs::path& folder = job_->output_dir;
  Names names{kConfigFile, kSummaryFile};
  if (job_->command == DSH_PREDICT)
    names.insert(names.begin(), {kPredictedTensorsFile, kPredictedTextsFile});
  names = files_in(folder, names);

  // Only an earlier evaluation's files may be moved.
  const fs::path mark = folder / ".evaluation";
  if (!names.empty() && !fs::exists(mark)) {
    throw UsageError(
        (folder / names.front()).string() +
        " would be overwritten, and no earlier evaluation wrote it; use another --run-dir");
  }
  store::replace_file(mark, "");
  const json summary = read_summary(folder);
  const bool has_results = (summary.contains("status") && summary["status"] == "finished") ||
                           std::ranges::any_of(names, [](std::string_view name) {
                             return name == kPredictedTensorsFile || name == kPredictedTextsFile;
                           });
  if (has_results) {
    const fs::path target = unused_path(folder / kSetAsideFolder, "results");
    fs::create_directory(target);
    for (const std::string& name : names) fs::rename(folder / name, target / name);
    host_.info("moved the earlier results to " + target.string());
  }
  begin();
}

void RunRecords::begin() const {
  fs::remove(job_->output_dir / kSummaryFile);
  store::replace_file(job_->output_dir / kConfigFile, settings_text());
  job_->status->began = true;
}

void RunRecords::set_aside_run() const {
  const fs::path target = unused_path(path_ / kSetAsideFolder, "run");
  fs::create_directory(target);
  for (const std::string& name : files_of_training()) fs::rename(path_ / name, target / name);
  if (fs::exists(path_ / kRunIdFile)) fs::rename(path_ / kRunIdFile, target / kRunIdFile);
  host_.warn("moved the earlier run in this directory to " + target.string());
}

// A run that goes back writes another future. The one that it had is kept.
void RunRecords::set_aside_future(int64_t step) const {
  const auto steps = store::find_steps(path_ / kCheckpointsFolder);
  const auto summary = finished_summary();
  const bool had_finished_later = summary && summary->at("step") > step;
  if (steps.upper_bound(step) == steps.end() && !had_finished_later) return;

  const fs::path target =
      unused_path(path_ / kSetAsideFolder, "after-step-" + std::to_string(step));
  fs::create_directory(target);
  for (const std::string& name : files_in(path_, {kConfigFile, kSummaryFile})) {
    fs::copy(path_ / name, target / name, fs::copy_options::recursive);
  }
  // Only now, or a start that failed to copy would leave the next one no sign of a future to keep.
  const std::vector<fs::path> moved = store_.set_aside_after(step);
  if (had_finished_later) fs::rename(path_ / kModelFile, target / kModelFile);
  host_.warn("going back to step " + std::to_string(step) + "; what came after it is in " +
             target.string() +
             (moved.empty() ? "" : " and " + moved.front().parent_path().string()));
}

std::string RunRecords::settings_text() const {
  const dsh_host& host = host_.table();
  auto settings = nlohmann::ordered_json::parse(host.settings_json(&host));
  // A config file's paths start at its folder, so this still names the run after it has been moved.
  settings["run-dir"] = job_->output_dir == path_ ? "." : "..";
  return settings.dump(2) + "\n";
}

void RunRecords::write_summary(const char* status, const LoopState& state, json summary) const {
  summary["status"] = status;
  summary["step"] = state.step;
  summary["epoch"] = state.epoch;
  summary["samples"] = state.samples;
  summary["metrics"] = state.last_metrics;
  store::replace_file(job_->output_dir / kSummaryFile,
                      summary.dump(2, ' ', false, json::error_handler_t::replace) + "\n");
}

}  // namespace dshost
