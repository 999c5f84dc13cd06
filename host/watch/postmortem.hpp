// When one rank falls the others follow. This picks the one root cause and words it.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "core/job/job.hpp"

namespace dshost::host {

// After one rank has fallen, the others get this long to notice and flush.
inline constexpr std::chrono::seconds kGrace{2};

// How one rank ended, with the last state of its page.
struct RankEnd {
  int rank = 0;
  int exit_status = 0;
  int signal = 0;         // that ended it, if one did
  bool killed = false;    // by the launcher
  bool frozen = false;    // in its watchdog's judgement
  bool stopped = false;   // by a signal such as SIGSTOP
  bool returned = false;  // see RankPage
  int64_t failed_at_ns = 0;
  std::string failure;
  std::string plugin;
  Activity activity = Activity::kStarting;
  int64_t step = 0;
  int64_t epoch = 0;
  int64_t samples = 0;
  int64_t planned_steps = 0;
  bool began = false;

  bool is_orderly() const {
    return signal == 0 && returned && failed_at_ns == 0 &&
           (exit_status == kExitFinished || exit_status == kExitSuspended);
  }
};

enum class Blame : uint8_t {
  kOwn,     // the rank crashed or failed
  kOthers,  // it was waiting for other ranks
  kStuck    // it had to be killed
};

struct Failure {
  int rank = 0;
  int exit_status = kExitFailed;
  std::string report;
  Blame blame = Blame::kOwn;
};

// "loading a batch".
const char* describe_activity(Activity activity);

// `ends` are in the order in which the ranks ended. Nothing if all were orderly.
std::optional<Failure> find_root_cause(const std::vector<RankEnd>& ends);

// For a rank that has stood still for --timeout and is not taken for frozen.
std::string describe_slowness(const RankEnd& rank);

// What these ranks add to another launcher's report, as indented lines that each follow a line
// break. Empty if they were only waiting.
std::string describe_for_others(const std::vector<RankEnd>& ends);

}  // namespace dshost::host
