#include "host/run_directory.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <xxhash.h>

#include <climits>
#include <ctime>
#include <iomanip>
#include <sstream>

#include "core/job.hpp"
#include "core/store/run_files.hpp"
#include "host/config/site.hpp"
#include "host/config/site_record.hpp"
#include "host/error.hpp"
#include "host/log.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockFile = ".lock";
constexpr const char* kLogFolder = "logs";

std::string run_id(const Plan& plan) {
  std::ostringstream id;
  if (std::string job = plan.topology.placement.job_id; !job.empty()) {
    std::ranges::replace_if(
        job, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-'; }, '_');
    const std::string settings = plan.settings.result_json();
    id << job << '-' << std::hex << std::setw(8) << std::setfill('0')
       << XXH32(settings.data(), settings.size(), 0);
  } else {
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    id << std::put_time(::localtime_r(&now, &local), "%Y%m%d-%H%M%S");
  }
  return id.str();
}

[[noreturn]] void refuse_unwritable(const fs::path& path, const std::string& cause) {
  throw UsageError("cannot write to the run directory " + path.string() + ": " + cause +
                   "; choose another with --run-dir");
}

std::string this_process() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  ::gethostname(name.data(), name.size() - 1);
  return "pid " + std::to_string(::getpid()) + " on " + name.data() + "\n";
}

std::string holder_of(const Descriptor& lock) {
  std::array<char, 128> text{};
  if (::pread(lock.get(), text.data(), text.size() - 1, 0) <= 0) return "another dshost";
  const std::string line = text.data();
  return line.substr(0, line.find('\n'));
}

// Not an error, since a job's script may hold several runs.
void warn_of_runs_left_behind(const fs::path& fresh) {
  const auto job_of = [](const fs::path& directory) {
    const std::string id = directory.filename();
    return id.substr(0, id.rfind('-'));
  };
  std::error_code unreadable;
  for (const fs::path& other : fs::directory_iterator(fresh.parent_path(), unreadable)) {
    if (job_of(other) != job_of(fresh) || !fs::exists(other / kCheckpointsFolder, unreadable) ||
        fs::exists(other / kModelFile, unreadable)) {
      continue;
    }
    report(DSH_LOG_WARNING,
           "this requeued job begins a new run, since its unfinished one in " + other.string() +
               " has other settings. If a config file was edited meanwhile, go on with that run " +
               "by --config " + shell_quote((other / "config.json").string()) + " alone");
  }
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

fs::path intended_run_directory(const Plan& plan) {
  if (is_set(plan.settings["run-dir"])) return plan.settings.text("run-dir");
  const Placement& placement = plan.topology.placement;
  if (placement.process_count > 1 && placement.job_id.empty()) {
    throw UsageError(
        "this job has several processes but no id to name a directory; pass --run-dir, the same "
        "for all and on a file system that they share");
  }
  return fs::current_path() / "runs" / plan.model().name / run_id(plan);
}

RunDirectory::RunDirectory(const Plan& plan) : path_(intended_run_directory(plan)) {
  const Placement& placement = plan.topology.placement;
  try {
    if (placement.process == 0 && !is_set(plan.settings["run-dir"])) {
      create_default(/*must_be_new=*/placement.job_id.empty());
      if (is_fresh_default_ && placement.restarted && plan.command == "fit") {
        warn_of_runs_left_behind(path_);
      }
    }
    // A copy made with `*` has lost the hidden file.
    const bool holds_a_run = fs::exists(path_ / kRunIdFile) ||
                             fs::exists(path_ / kCheckpointsFolder) ||
                             fs::exists(path_ / kModelFile);
    const bool evaluates_a_run = plan.command != "fit" && holds_a_run;
    output_ = evaluates_a_run ? path_ / plan.command : path_;
    fs::create_directories(output_);
    if (::access(output_.c_str(), W_OK) != 0) refuse_unwritable(output_, errno_text());
    if (placement.process == 0) lock();
    if (placement.process == 0 && plan.command == "fit") adopt_site_defaults(plan, path_);
    // Other processes may get here first, or not share process 0's file system.
    fs::create_directory(logs());
  } catch (const fs::filesystem_error& error) {
    refuse_unwritable(path_, error.code().message());
  }
}

void RunDirectory::create_default(bool must_be_new) {
  const fs::path parent = path_.parent_path();
  for (fs::path folder = parent; !fs::exists(folder); folder = folder.parent_path()) {
    created_parents_.push_back(folder);
  }
  fs::create_directories(parent);
  const std::string id = path_.filename();
  is_fresh_default_ = fs::create_directory(path_);
  for (int attempt = 2; must_be_new && !is_fresh_default_; ++attempt) {
    path_ = parent / (id + "-" + std::to_string(attempt));
    is_fresh_default_ = fs::create_directory(path_);
  }
}

void RunDirectory::lock() {
  lock_ = Descriptor(::open((output_ / kLockFile).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock_) refuse_unwritable(output_, errno_text());
  if (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) {
      throw UsageError("the run directory " + output_.string() + " is in use by " +
                       holder_of(lock_) + "; wait for that run, or choose another --run-dir");
    }
    // Some cluster file systems are mounted without locks.
    report(DSH_LOG_WARNING, "cannot lock " + output_.string() + " (" + errno_text() +
                                "), so make sure that no other run uses it");
  }
  const std::string holder = this_process();
  if (::pwrite(lock_.get(), holder.data(), holder.size(), 0) < 0 ||
      ::ftruncate(lock_.get(), static_cast<off_t>(holder.size())) != 0) {
    refuse_unwritable(output_, errno_text());
  }
}

fs::path RunDirectory::logs() const { return output_ / kLogFolder; }

fs::path RunDirectory::log_file(int rank) const {
  return logs() / ("rank-" + std::to_string(rank) + ".log");
}

void RunDirectory::discard_if_unused() {
  if (!is_fresh_default_) return;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(path_, ignored)) {
    if (!contains({kLockFile, kLogFolder, kSiteRecordFile}, entry.path().filename().string()))
      return;
  }
  lock_.close();  // NFS cannot remove a folder with an open file in it
  fs::remove_all(path_, ignored);
  for (const fs::path& folder : created_parents_) fs::remove(folder, ignored);  // only if empty
}

}  // namespace dshost::host
