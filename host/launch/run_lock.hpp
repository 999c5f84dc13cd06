// Keeps two runs out of one directory.
//
// flock alone would not: some cluster file systems have no locks, and others keep them within one
// node. So the holder also rewrites the lock's file every few seconds, and a newcomer that finds a
// holder's name there watches for that. No clocks are compared.
#pragma once

#include <chrono>
#include <cstdint>
#include <dshost/sdk/run_layout.hpp>
#include <filesystem>
#include <string>

#include "host/base/descriptor.hpp"

namespace dshost::host {

// What the lock's file says. To read it takes no lock.
struct LockText {
  explicit LockText(const std::string& text);

  // Whether `pid` is a process that this one can see, or could while it lived.
  [[nodiscard]] bool pid_is_ours_to_see() const;

  std::string holder;  // the last one, even if it has given the lock back
  std::string kernel;
  std::string pid_namespace;
  pid_t pid = 0;  // 0 if the lock was given back
  std::string note;
};

class RunLock {
 public:
  static constexpr std::chrono::seconds kRenewal{2};
  // A holder that has been silent for this long counts as dead.
  static constexpr std::chrono::seconds kPatience{15};

  // Throws a UsageError that names the holder, or a std::system_error.
  explicit RunLock(std::filesystem::path folder, std::chrono::milliseconds patience = kPatience);
  RunLock(const RunLock&) = delete;
  RunLock& operator=(const RunLock&) = delete;
  ~RunLock();

  // Call it every kRenewal. Returns false if the lock's file is gone, and throws if another run
  // has taken it. `note` is a line for those who watch the run.
  [[nodiscard]] bool renew(const std::string& note);

  // "pid 12 on node3", as the file names this process.
  static std::string own_name();

  // For a forked rank, so that the lock ends with the launcher. The launcher's hold is unaffected.
  void leave_to_parent() { file_.close(); }

 private:
  [[nodiscard]] std::filesystem::path path() const { return folder_ / kLockFile; }
  [[nodiscard]] bool is_ours(const std::string& text) const;
  [[noreturn]] void refuse(const std::string& text) const;
  void wait_out_holder(bool has_flock, std::chrono::milliseconds patience) const;
  bool sign(const std::string& note = "");

  std::filesystem::path folder_;
  Descriptor file_;
  std::string signature_;
  int64_t renewals_ = 0;
};

}  // namespace dshost::host
