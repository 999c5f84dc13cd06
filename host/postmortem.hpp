// When one rank falls the others follow. This picks the one root cause and words it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/job.hpp"

namespace dshost::host {

// How one rank ended, with the last state of its page.
struct RankEnd {
  int rank = 0;
  int exit_status = 0;
  int signal = 0;         // that ended it, if one did
  bool killed = false;    // by the launcher
  bool returned = false;  // see RankPage
  int64_t failed_at_ns = 0;
  std::string failure;
  std::string plugin;
  Activity activity = Activity::kStarting;
  int64_t step = 0;
  int64_t epoch = 0;
  int64_t samples = 0;
  bool began = false;

  bool is_orderly() const {
    return signal == 0 && returned && failed_at_ns == 0 &&
           (exit_status == kExitFinished || exit_status == kExitSuspended);
  }
};

struct Failure {
  int rank = 0;
  int exit_status = kExitFailed;
  std::string report;
};

// `ends` are in the order in which the ranks ended. Nothing if all were orderly.
std::optional<Failure> find_root_cause(const std::vector<RankEnd>& ends);

}  // namespace dshost::host
