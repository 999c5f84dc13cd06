#include "core/loop/run_directory.hpp"

#include <array>
#include <dshost/sdk/checkpoint_link.hpp>
#include <fstream>
#include <random>
#include <sstream>

#include "core/job.hpp"
#include "core/loop/views.hpp"
#include "core/store/durable_file.hpp"
#include "core/store/layout.hpp"
#include "core/store/run_files.hpp"

namespace dshost {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kHistoryFile = "metrics.jsonl";
// Only these and the views are ever moved: the directory may hold the user's own files.
constexpr std::array kRunFiles{kSummaryFile, kCheckpointsFolder, kModelFile, kHistoryFile,
                               kConfigFile};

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

std::vector<const char*> with_views(std::vector<const char*> names, const fs::path& folder) {
  std::ranges::copy(find_views(folder), std::back_inserter(names));
  return names;
}

fs::path unused_path(const fs::path& folder, const std::string& stem) {
  fs::create_directories(folder);
  for (int number = 1;; ++number) {
    fs::path path = folder / (stem + "-" + std::to_string(number));
    if (!fs::exists(path)) return path;
  }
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

RunDirectory::RunDirectory(const Context& context)
    : context_(&context), path_(context.job.run_dir), store_(path_ / kCheckpointsFolder) {}

std::optional<json> RunDirectory::finished_summary() const {
  json summary = read_summary(path_);
  if (!summary.contains("conditions") || summary["status"] != "finished") return std::nullopt;
  return summary;
}

std::optional<store::Checkpoint> RunDirectory::find_checkpoint() const {
  const auto resume = context_->settings.get<std::string>("resume");
  if (resume == "never") return std::nullopt;
  if (resume == "auto") {
    return store_.newest_resumable([&](const std::string& text) { context_->host.warn(text); });
  }

  fs::path path =
      resume == "best" || resume == "last" ? path_ / kCheckpointsFolder / resume : fs::path(resume);
  if (fs::exists(path / kCheckpointsFolder)) path /= fs::path(kCheckpointsFolder) / "last";
  return store::read_beside_live_run(path, [&] { return open_verified(path); });
}

std::optional<store::Checkpoint> RunDirectory::newest_checkpoint() const {
  return store_.newest([&](const std::string& text) { context_->host.warn(text); });
}

bool RunDirectory::resumes_by_name() const {
  const auto resume = context_->settings.get<std::string>("resume");
  return resume != "auto" && resume != "never";
}

json RunDirectory::recorded_setting(const char* name) const {
  const json config =
      json::parse(read_text(path_ / kConfigFile), nullptr, /*allow_exceptions=*/false);
  return config.contains(name) ? config[name] : json();
}

bool RunDirectory::holds(const store::Checkpoint& checkpoint) const {
  std::error_code missing;
  return fs::equivalent(checkpoint.path(), store_.path_of(checkpoint.info().step), missing);
}

bool RunDirectory::is_unused() const {
  return find_views(path_).empty() && std::ranges::none_of(kRunFiles, [&](const char* name) {
           return has_content(path_ / name);
         });
}

// The same command, dead before its first checkpoint: starting again makes all of it anew.
bool RunDirectory::holds_only_an_earlier_attempt() const {
  return !has_content(path_ / kCheckpointsFolder) && !fs::exists(path_ / kModelFile) &&
         read_text(path_ / kConfigFile) == settings_text();
}

std::string RunDirectory::claim_for_training(const store::Checkpoint* checkpoint) const {
  if (checkpoint != nullptr && holds(*checkpoint)) {
    set_aside_future(checkpoint->info().step);
  } else {
    // First the copy, since the checkpoint may lie among what is about to be set aside.
    const fs::path incoming = path_ / ".incoming";
    fs::remove_all(incoming);
    if (checkpoint != nullptr) copy_durably(checkpoint->path(), incoming);
    if (!is_unused() && (checkpoint != nullptr || !holds_only_an_earlier_attempt()))
      set_aside_run();
    if (checkpoint != nullptr) {
      fs::create_directories(path_ / kCheckpointsFolder);
      fs::rename(incoming, store_.path_of(checkpoint->info().step));
      store_.link("last", checkpoint->info().step);
    }
  }
  std::string run_id = read_text(path_ / kRunIdFile);
  if (run_id.empty()) store::replace_file(path_ / kRunIdFile, run_id = make_run_id());
  begin();
  return run_id;
}

void RunDirectory::claim_for_evaluation() const {
  const fs::path& folder = context_->job.output_dir;
  std::vector<const char*> names = with_views({kConfigFile, kSummaryFile, kHistoryFile}, folder);
  if (context_->run().command == DSH_PREDICT) {
    names.insert(names.begin(), {kPredictedTensorsFile, kPredictedTextsFile});
  }
  std::erase_if(names, [&](const char* name) { return !fs::exists(folder / name); });

  // Only an earlier evaluation's files may be moved.
  const fs::path mark = folder / ".evaluation";
  if (!names.empty() && !fs::exists(mark)) {
    throw UsageError((folder / names.front()).string() + " would be lost; use another --run-dir");
  }
  store::replace_file(mark, "");
  const json summary = read_summary(folder);
  const bool has_results = (summary.contains("status") && summary["status"] == "finished") ||
                           std::ranges::any_of(names, [](std::string_view name) {
                             return name == kPredictedTensorsFile || name == kPredictedTextsFile;
                           });
  if (has_results) {
    const fs::path target = unused_path(folder / "set-aside", "results");
    fs::create_directory(target);
    for (const char* name : names) fs::rename(folder / name, target / name);
    context_->host.info("moved the earlier results to " + target.string());
  }
  begin();
}

void RunDirectory::begin() const {
  fs::remove(context_->job.output_dir / kSummaryFile);
  store::replace_file(context_->job.output_dir / kConfigFile, settings_text());
  context_->status.began = true;
}

void RunDirectory::set_aside_run() const {
  const fs::path target = unused_path(path_ / "set-aside", "run");
  fs::create_directory(target);
  for (const char* name : with_views({kRunFiles.begin(), kRunFiles.end()}, path_)) {
    if (fs::exists(path_ / name)) fs::rename(path_ / name, target / name);
  }
  if (fs::exists(path_ / kRunIdFile)) fs::rename(path_ / kRunIdFile, target / kRunIdFile);
  context_->host.warn("moved the earlier run in this directory to " + target.string());
}

// A run that goes back writes another future. The one that it had is kept.
void RunDirectory::set_aside_future(int64_t step) const {
  const auto steps = store::find_steps(path_ / kCheckpointsFolder);
  const auto summary = finished_summary();
  const bool had_finished_later = summary && summary->at("step") > step;
  if (steps.upper_bound(step) == steps.end() && !had_finished_later) return;

  const fs::path target = unused_path(path_ / "set-aside", "after-step-" + std::to_string(step));
  fs::create_directory(target);
  for (const char* name : with_views({kHistoryFile, kConfigFile, kSummaryFile}, path_)) {
    if (fs::exists(path_ / name))
      fs::copy(path_ / name, target / name, fs::copy_options::recursive);
  }
  // Only now, or a start that failed to copy would leave the next one no sign of a future to keep.
  const std::vector<fs::path> moved = store_.set_aside_after(step);
  if (had_finished_later) fs::rename(path_ / kModelFile, target / kModelFile);
  context_->host.warn("going back to step " + std::to_string(step) + "; what came after it is in " +
                      target.string() +
                      (moved.empty() ? "" : " and " + moved.front().parent_path().string()));
}

std::string RunDirectory::settings_text() const {
  const dsh_host& host = context_->host.table();
  auto settings = nlohmann::ordered_json::parse(host.settings_json(&host));
  // A config file's paths start at its folder, so this still names the run after it has been moved.
  settings["run-dir"] = context_->job.output_dir == path_ ? "." : "..";
  return settings.dump(2) + "\n";
}

void RunDirectory::write_summary(const char* status, json summary) const {
  const LoopState& state = context_->state;
  summary["status"] = status;
  summary["step"] = state.step;
  summary["epoch"] = state.epoch;
  summary["samples"] = state.samples;
  summary["metrics"] = state.last_metrics;
  store::replace_file(context_->job.output_dir / kSummaryFile,
                      summary.dump(2, ' ', false, json::error_handler_t::replace) + "\n");
}

}  // namespace dshost
