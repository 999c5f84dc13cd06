// The run's directory: its creation and its lock.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <vector>

#include "host/launch/pulse.hpp"
#include "host/launch/run_lock.hpp"
#include "host/plan/plan.hpp"

namespace dshost::host {

class RunDirectory {
 public:
  // Creates it. Process 0 locks it, or throws a UsageError that names who holds it.
  explicit RunDirectory(const Plan& plan);

  // For people. It follows a move that `watch` has seen.
  const std::filesystem::path& name() const { return name_; }
  const std::filesystem::path& output_name() const { return output_name_; }

  // For reading and writing. These stay with the directory if it is moved or replaced.
  const std::filesystem::path& path() const { return path_; }
  // Where this command writes; see Job::output_dir.
  const std::filesystem::path& output() const { return output_; }
  std::filesystem::path logs() const;
  std::filesystem::path log_file(int rank) const;

  // Call it often while the ranks run. It renews the lock, with the progress of this process's
  // first rank, and throws if the directory has been deleted or has become another run's.
  void watch(const RankStatus& first_rank);

  // For a forked rank, so that the lock ends with the launcher. The launcher's hold is unaffected.
  void close_lock();

  // Removes a directory that dshost named and created, if nothing but logs came of it.
  void discard_if_unused();

 private:
  void create_default(bool must_be_new);
  void follow_move();

  std::filesystem::path name_;
  std::filesystem::path output_name_;
  std::filesystem::path path_;
  std::filesystem::path output_;
  bool is_fresh_default_ = false;
  std::vector<std::filesystem::path> created_parents_;  // innermost first
  std::optional<RunLock> lock_;
  std::chrono::steady_clock::time_point watched_at_ = std::chrono::steady_clock::now();
  bool lock_is_missing_ = false;
  PulseMeter pulse_;
};

}  // namespace dshost::host
