#include "host/launch/run_directory.hpp"

#include <dshost/sdk/run_layout.hpp>

#include "host/base/error.hpp"
#include "host/base/held_folder.hpp"
#include "host/base/host_files.hpp"
#include "host/base/log.hpp"
#include "host/config/site.hpp"
#include "host/config/site_record.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse_unwritable(const fs::path& path, const std::string& cause) {
  throw UsageError("cannot write to the run directory " + path.string() + ": " + cause +
                   "; choose another with --run-dir");
}

// A manifest cannot prove that a callback leaves the result alone, so the user hears of each.
void adopt_site_defaults(const Plan& plan, const fs::path& run_directory) {
  keep_site_record(plan.site_record, run_directory);
  Names added;
  for (const Choice& choice : plan.plugins) {
    const auto origin = plan.plugin_origins.find(choice.manifest().name);
    if (origin != plan.plugin_origins.end() && origin->second.ends_with(kSiteMark)) {
      added.push_back(origin->first);
    }
  }
  if (added.empty()) return;
  report(DSH_LOG_INFO,
         "the site's defaults add " + join(added, ", ") + "; --no-plugin NAME leaves one out");
}

}  // namespace

RunDirectory::RunDirectory(const Plan& plan) : name_(intended_run_directory(plan)) {
  const Placement& placement = plan.topology.placement;
  try {
    if (placement.process == 0 && !is_set(plan.settings["run-dir"])) {
      create_default(/*must_be_new=*/placement.job_id.empty());
    }
    fs::create_directories(name_);
    output_ = path_ = hold_folder(name_);
    output_name_ = name_;
    if (plan.command != "fit" && holds_a_run(path_)) {
      fs::create_directory(path_ / plan.command);
      output_ = hold_folder(path_ / plan.command);
      output_name_ /= plan.command;
    }
    if (::access(output_.c_str(), W_OK) != 0) refuse_unwritable(output_name_, errno_text());
    if (placement.process == 0) lock_.emplace(output_);
    if (placement.process == 0 && plan.command == "fit") adopt_site_defaults(plan, path_);
    // Other processes may get here first, or not share process 0's file system.
    fs::create_directory(logs());
  } catch (const std::system_error& error) {
    refuse_unwritable(name_, error.code().message());
  }
}

void RunDirectory::create_default(bool must_be_new) {
  const fs::path parent = name_.parent_path();
  for (fs::path folder = parent; !fs::exists(folder); folder = folder.parent_path()) {
    created_parents_.push_back(folder);
  }
  fs::create_directories(parent);
  const std::string id = name_.filename();
  is_fresh_default_ = fs::create_directory(name_);
  for (int attempt = 2; must_be_new && !is_fresh_default_; ++attempt) {
    name_ = parent / (id + "-" + std::to_string(attempt));
    is_fresh_default_ = fs::create_directory(name_);
  }
}

void RunDirectory::watch(const RankStatus& first_rank) {
  const auto now = std::chrono::steady_clock::now();
  pulse_.look(first_rank, now);
  if (!lock_ || now - watched_at_ < RunLock::kRenewal) return;
  watched_at_ = now;
  const bool was_missing =
      std::exchange(lock_is_missing_, !lock_->renew(pulse_.read(first_rank, now).line()));
  std::error_code unreadable;
  if (!lock_is_missing_) {
    follow_move();
  } else if (!fs::exists(logs(), unreadable)) {
    throw std::runtime_error("the run directory " + output_name_.string() +
                             " has been deleted, so this run ends");
  } else if (was_missing) {
    // Only the lock's file went. Taken at the first look, it would get in the way of an `rm -r`.
    lock_.emplace(output_);
    lock_is_missing_ = false;
  }
}

void RunDirectory::follow_move() {
  std::error_code fault;
  if (fs::equivalent(name_, path_, fault)) return;
  const fs::path present = fs::canonical(path_, fault);
  if (fault || present == name_) return;
  report(DSH_LOG_WARNING, "the run directory " + name_.string() + " has been moved to " +
                              present.string() + "; the run goes on there, and resumes only " +
                              "with that --run-dir");
  name_ = present;
}

void RunDirectory::close_lock() {
  if (lock_) lock_->leave_to_parent();
}

fs::path RunDirectory::logs() const { return output_ / kLogsFolder; }

fs::path RunDirectory::log_file(int rank) const {
  return logs() / ("rank-" + std::to_string(rank) + ".log");
}

void RunDirectory::discard_if_unused() {
  if (!is_fresh_default_) return;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(path_, ignored)) {
    const std::string name = entry.path().filename();
    if (!contains({kLockFile, kLogsFolder, kSiteRecordFile, kCommandFile}, name)) return;
  }
  const fs::path present = fs::canonical(path_, ignored);
  lock_.reset();  // NFS cannot remove a folder with an open file in it
  fs::remove_all(present, ignored);
  for (const fs::path& folder : created_parents_) fs::remove(folder, ignored);  // only if empty
}

}  // namespace dshost::host
