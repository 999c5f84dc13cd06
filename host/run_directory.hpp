// The run's directory: its name, its creation and its lock.
#pragma once

#include <filesystem>
#include <vector>

#include "host/descriptor.hpp"
#include "host/plan.hpp"

namespace dshost::host {

// --run-dir, else runs/MODEL/JOB-HASH under a scheduler, else runs/MODEL/TIMESTAMP. Absolute.
// Several processes cannot agree on a timestamp, so they get a UsageError instead.
std::filesystem::path intended_run_directory(const Plan& plan);

class RunDirectory {
 public:
  // Creates it. Process 0 locks it, or throws a UsageError that names who holds it.
  explicit RunDirectory(const Plan& plan);

  const std::filesystem::path& path() const { return path_; }
  // Where this command writes; see Job::output_dir.
  const std::filesystem::path& output() const { return output_; }
  std::filesystem::path logs() const;
  std::filesystem::path log_file(int rank) const;

  // For a forked rank, so that the lock ends with the launcher. The launcher's hold is unaffected.
  void close_lock() { lock_.close(); }

  // Removes a directory that dshost named and created, if nothing but logs came of it.
  void discard_if_unused();

 private:
  void create_default(bool must_be_new);
  void lock();

  std::filesystem::path path_;
  std::filesystem::path output_;
  bool is_fresh_default_ = false;
  std::vector<std::filesystem::path> created_parents_;  // innermost first
  Descriptor lock_;
};

}  // namespace dshost::host
