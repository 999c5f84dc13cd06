#include "host/watch/postmortem.hpp"

#include <csignal>

#include "host/base/signals.hpp"
#include "host/base/text.hpp"

namespace dshost::host {
namespace {

std::string whereabouts(const RankEnd& end) {
  return (end.plugin.empty() ? "" : "in plugin " + quote(end.plugin) + " ") + "while " +
         describe_activity(end.activity) + ", at step " + std::to_string(end.step);
}

std::string name(const RankEnd& end) { return "rank " + std::to_string(end.rank); }

bool recorded_a_failure(const RankEnd& end) { return end.failed_at_ns != 0; }

// It went without a word, so whatever the others recorded is only the closed connection.
bool vanished(const RankEnd& end) {
  return !end.is_orderly() && !end.killed && !recorded_a_failure(end);
}

Failure explain_vanishing(const RankEnd& end) {
  std::string report = name(end);
  if (end.signal == 0) {
    report += " exited unexpectedly with status " + std::to_string(end.exit_status);
  } else {
    report += (end.signal == SIGKILL ? " was killed by " : " crashed with ") +
              describe_signal(end.signal);
  }
  report += " " + whereabouts(end);
  if (end.signal == SIGKILL) {
    report +=
        "\n  Unless somebody killed it, it probably ran out of memory (see dmesg): lower "
        "--batch-size or ask for more memory";
  } else if (end.signal == 0 && !end.returned) {
    report += "\n  A plugin or a library called exit, where it should return an error";
  }
  return {.rank = end.rank, .report = report};
}

bool was_waiting(const RankEnd& end) {
  return end.activity == Activity::kWaitingForRanks || end.activity == Activity::kConnecting;
}

// A strategy or a model also waits for other ranks within a pass. Only the words tell that.
bool timed_out(const RankEnd& end) {
  const std::string text = lower(end.failure);
  return text.find("timed out") != std::string::npos || text.find("timeout") != std::string::npos;
}

std::string describe_hang(const RankEnd& end) {
  return (end.stopped ? "it was stopped by a signal " : "it was stuck ") + whereabouts(end);
}

// One that is itself waiting is no cause, unless it has been stopped.
std::string name_the_silent(const std::vector<RankEnd>& ends) {
  std::string lines;
  for (const RankEnd& end : ends) {
    if (!end.killed || recorded_a_failure(end) || (was_waiting(end) && !end.stopped)) continue;
    lines += "\n  " + name(end) + " never answered; " + describe_hang(end);
  }
  return lines;
}

// The command is at fault, so where the rank was is of no help. Its number is, if rank 0 has not
// made the same complaint, as when a file is missing on one node.
Failure explain_usage(const RankEnd& cause, const std::vector<RankEnd>& ends) {
  const bool is_common = std::ranges::any_of(
      ends, [&](const RankEnd& end) { return end.rank == 0 && end.failure == cause.failure; });
  return {cause.rank, kExitUsage, (is_common ? "" : "on " + name(cause) + ": ") + cause.failure};
}

Failure explain_recorded(const RankEnd& cause, const std::vector<RankEnd>& ends) {
  if (cause.signal == 0 && cause.exit_status == kExitUsage) return explain_usage(cause, ends);
  Failure failure{cause.rank, kExitFailed,
                  name(cause) + " failed " + whereabouts(cause) + ": " + cause.failure};
  if (was_waiting(cause) || timed_out(cause)) {
    failure.blame = Blame::kOthers;
    failure.report += name_the_silent(ends);
  }
  return failure;
}

}  // namespace

const char* describe_activity(Activity activity) {
  switch (activity) {
    case Activity::kStarting:
      return "starting";
    case Activity::kConnecting:
      return "connecting to the other ranks";
    case Activity::kOpeningData:
      return "opening the data";
    case Activity::kBuilding:
      return "building the model";
    case Activity::kRestoring:
      return "restoring a checkpoint";
    case Activity::kLoadingBatch:
      return "loading a batch";
    case Activity::kForward:
      return "running the forward pass";
    case Activity::kBackward:
      return "running the backward pass";
    case Activity::kWaitingForRanks:
      return "waiting for the other ranks";
    case Activity::kUpdating:
      return "updating the weights";
    case Activity::kEvaluating:
      return "evaluating";
    case Activity::kSaving:
      return "saving a checkpoint";
    case Activity::kHandlingEvent:
      return "handling an event";
    case Activity::kFinishing:
      return "finishing";
  }
  return "running";
}

std::optional<Failure> find_root_cause(const std::vector<RankEnd>& ends) {
  if (const auto end = std::ranges::find_if(ends, vanished); end != ends.end()) {
    return explain_vanishing(*end);
  }
  const RankEnd* earliest = nullptr;
  for (const RankEnd& end : ends) {
    if (!recorded_a_failure(end)) continue;
    if (earliest == nullptr || end.failed_at_ns < earliest->failed_at_ns) earliest = &end;
  }
  if (earliest != nullptr) return explain_recorded(*earliest, ends);
  if (const auto end = std::ranges::find_if(ends, &RankEnd::killed); end != ends.end()) {
    const char* fault = end->frozen ? " made no progress within --timeout; "
                                    : " did not end within --timeout of the other ranks; ";
    return Failure{.rank = end->rank,
                   .report = name(*end) + fault + describe_hang(*end),
                   .blame = Blame::kStuck};
  }
  return std::nullopt;
}

std::string describe_slowness(const RankEnd& rank) {
  return name(rank) + " has spent more than --timeout " + whereabouts(rank) +
         "; it may only be slow, so the run goes on";
}

std::string describe_for_others(const std::vector<RankEnd>& ends) {
  const std::optional<Failure> failure = find_root_cause(ends);
  return failure && failure->blame == Blame::kOwn ? "\n  " + failure->report
                                                  : name_the_silent(ends);
}

}  // namespace dshost::host
