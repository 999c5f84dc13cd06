// How the launchers of one job tell each other of trouble: small files in logs/stalls. A job that
// keeps moving writes none. A file system that fails costs only the explanation.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "host/plan/topology.hpp"
#include "host/watch/postmortem.hpp"

namespace dshost::host {

// It does nothing in a job of one process.
class FailureNotes {
 public:
  // Clears what an earlier attempt left.
  FailureNotes(const std::filesystem::path& logs, Topology topology);

  // `ranks` are those of this process that have ended, failed or stood still; the last count as
  // killed. Returns whether they wait in vain, because another launcher has given up.
  bool update(const std::vector<RankEnd>& ranks);

  // The last word on this process's ranks: their failure, if any, with what the other launchers
  // know of its cause. It takes kGrace and a moment if these ranks were only waiting.
  std::optional<Failure> conclude(const std::vector<RankEnd>& ends);

 private:
  std::filesystem::path note_of(int process) const;
  std::filesystem::path verdict() const { return folder_ / (job_ + ".verdict"); }
  void post(const std::filesystem::path& file, const std::string& text) const;
  void withdraw();
  std::optional<std::string> read(const std::filesystem::path& file) const;
  std::string ask_the_others() const;

  std::filesystem::path folder_;
  Topology topology_;
  std::string job_;  // another job may have been given the same directory by mistake
  std::optional<std::string> posted_;
  std::chrono::steady_clock::time_point next_look_;
};

}  // namespace dshost::host
