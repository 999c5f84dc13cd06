// Whether a process is at work in a directory. The lock is only read: to try it could turn away a
// run that is starting.
//
// On the holder's own machine the kernel knows. Elsewhere the only evidence is that the holder
// rewrites the lock's file every RunLock::kRenewal. A fresh time on it counts as life. An old one
// may only mean that the clocks disagree, so the file is then watched for a change.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "host/launch/pulse.hpp"

namespace dshost::host::status {

enum class Life : uint8_t {
  kReleased,  // the lock was given back, or there is none
  kAlive,
  kPaused,  // by SIGSTOP or Ctrl-Z
  kGone,    // it was on this machine, and has ended without giving the lock back
  kSilent
};

struct Liveness {
  Life life = Life::kReleased;
  std::string holder;  // "pid 12 on node3"
  std::optional<Pulse> pulse;
  double renewed_at = 0;
  std::string text;  // of the lock

  [[nodiscard]] bool is_held() const { return life == Life::kAlive || life == Life::kPaused; }
};

class LifeProbe {
 public:
  // `skew` is by how much this machine's clock may be ahead of the run's and the file server's.
  explicit LifeProbe(std::chrono::seconds skew);

  // Does not wait, and so takes an old time for silence. Several threads may call it.
  [[nodiscard]] Liveness glance(const std::filesystem::path& directory) const;

  // Watches the silent ones that a wrong clock could explain, all at once, for a few seconds.
  void settle(const std::vector<std::filesystem::path>& directories,
              std::vector<Liveness>& glances) const;

  // dshost-tune only names itself in its lock, and never renews it. Nothing if it ran elsewhere.
  [[nodiscard]] std::optional<bool> sees_search_driver(
      const std::filesystem::path& directory) const;

 private:
  std::chrono::seconds skew_;
  std::set<std::pair<int64_t, uint64_t>> flocks_;  // of this machine: the pid and the inode
};

}  // namespace dshost::host::status
