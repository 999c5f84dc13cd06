#include "host/launch/supervisor.hpp"

#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <cstring>

#include "host/base/log.hpp"
#include "host/base/process.hpp"
#include "host/launch/rank.hpp"
#include "host/load/libtorch.hpp"
#include "host/watch/watchdog.hpp"

namespace dshost::host {
namespace {

using Clock = std::chrono::steady_clock;

// A rank that stands still for this part of --timeout is reported to the other launchers.
constexpr double kStallFraction = 0.25;

// What a rank notes in shared memory wakes nobody, so the launcher looks this often.
constexpr timespec kLookInterval{.tv_sec = 0, .tv_nsec = 200'000'000};

class Supervisor {
 public:
  Supervisor(const Plan& plan, RunDirectory& directory, const StopSignals& signals,
             FailureNotes& notes)
      : plan_(plan),
        directory_(directory),
        signals_(signals),
        notes_(notes),
        timeout_(plan.timeout()),
        pages_(static_cast<size_t>(plan.topology.ranks)) {
    // Blocked, SIGCHLD stays pending until it is waited for, so no exit is slept through.
    ::sigemptyset(&child_ended_);
    ::sigaddset(&child_ended_, SIGCHLD);
    ::sigprocmask(SIG_BLOCK, &child_ended_, nullptr);
    signals_.set_supervised(true);
  }
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  ~Supervisor() {
    kill_all();
    signals_.set_supervised(false);
    ::sigprocmask(SIG_UNBLOCK, &child_ended_, nullptr);
  }

  void start(int index, Rendezvous& rendezvous) {
    const pid_t pid = fork_child("cannot start a rank");
    if (pid == 0) {
      ::sigprocmask(SIG_UNBLOCK, &child_ended_, nullptr);
      directory_.close_lock();
      run_rank({plan_, directory_, rendezvous, signals_.first(), index, page(index)});
    }
    // Other ranks notice a frozen one themselves, unless all are frozen or the last has ended.
    const int patience = plan_.topology.world_size() == 1 ? 1 : Watchdog::kLeniency;
    running_.push_back(
        {pid, index, Watchdog(timeout_ * patience, [pid] { return measure_effort(pid); })});
  }

  std::vector<RankEnd> wait(Milestones due) {
    Clock::time_point looked_at = Clock::now();
    while (!running_.empty() && !signals_.must_quit() && Clock::now() < deadline_ && !is_frozen()) {
      ::sigtimedwait(&child_ended_, nullptr, &kLookInterval);
      const Clock::time_point last_look = std::exchange(looked_at, Clock::now());
      for (Child& child : running_) watch(child, looked_at - last_look);
      std::erase_if(running_, [](const Child& child) { return child.has_ended; });
      directory_.watch(page(0).status);
      if (due.on_beginning && page(0).status.began) std::exchange(due.on_beginning, nullptr)();
      if (due.on_work && is_past_set_up()) std::exchange(due.on_work, nullptr)();
      acknowledge_stop();
      tighten_deadline();
    }
    kill_all();
    return ends_;
  }

 private:
  struct Child {
    pid_t pid;
    int index;
    Watchdog watchdog;
    bool stopped = false;
    bool has_ended = false;
  };

  RankPage& page(int index) const { return pages_[static_cast<size_t>(index)]; }

  void watch(Child& child, Clock::duration elapsed) {
    int status = 0;
    if (::waitpid(child.pid, &status, WNOHANG | WUNTRACED | WCONTINUED) > 0) {
      child.has_ended = WIFEXITED(status) || WIFSIGNALED(status);
      if (child.has_ended) return record_end(child, status, /*was_killed=*/false);
      child.stopped = WIFSTOPPED(status);
    }
    const RankStatus& now = page(child.index).status;
    const bool was_slow = child.watchdog.standstill() > timeout_;
    child.watchdog.look({now.activity, now.plugin, now.step, now.samples, now.meetings}, elapsed);
    if (!was_slow && child.watchdog.standstill() > timeout_ && !child.watchdog.is_frozen() &&
        plan_.topology.world_size() == 1) {
      report(DSH_LOG_INFO, describe_slowness(read_page(child)));
    }
  }

  bool is_frozen() const {
    return std::ranges::all_of(running_, &Watchdog::is_frozen, &Child::watchdog);
  }

  bool is_past_set_up() const { return page(0).status.activity > Activity::kRestoring; }

  // The ranks that have ended, failed or stood still, as if the last had been killed now.
  std::vector<RankEnd> ranks_of_note() const {
    std::vector<RankEnd> ranks = ends_;
    for (const Child& child : running_) {
      const bool stands_still = child.watchdog.standstill() > timeout_ * kStallFraction;
      if (!stands_still && page(child.index).status.failed_at_ns == 0) continue;
      ranks.push_back(read_page(child));
      ranks.back().killed = true;
    }
    return ranks;
  }

  void acknowledge_stop() {
    const int signal = signals_.first();
    if (signal == 0 || std::exchange(acknowledged_, true)) return;
    report(DSH_LOG_INFO, "received " + describe_signal(signal) + "; stopping after this step" +
                             (signal == SIGINT ? " (Ctrl-C again quits without saving)" : ""));
  }

  void tighten_deadline() {
    const auto has_failed = [&](const Child& child) {
      return page(child.index).status.failed_at_ns != 0;
    };
    const bool job_has_failed = notes_.update(ranks_of_note());
    if (job_has_failed || !std::ranges::all_of(ends_, &RankEnd::is_orderly)) {
      deadline_ = std::min(deadline_, Clock::now() + kGrace);
    } else if (!ends_.empty() || std::ranges::any_of(running_, has_failed)) {
      // No rank waits for one that hangs on its way out, so the launcher must.
      deadline_ =
          std::min(deadline_, Clock::now() + kGrace + std::chrono::ceil<Clock::duration>(timeout_));
    }
  }

  void kill_all() {
    for (const Child& child : running_) ::kill(child.pid, SIGKILL);
    for (const Child& child : running_) {
      int status = 0;
      ::waitpid(child.pid, &status, 0);
      record_end(child, status, /*was_killed=*/true);
    }
    running_.clear();
  }

  void record_end(const Child& child, int status, bool was_killed) {
    remove_openmp_file_of(child.pid);
    RankEnd end = read_page(child);
    end.exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
    end.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    end.killed = was_killed && end.signal == SIGKILL;
    ends_.push_back(std::move(end));
  }

  // A crashing rank may have written anything there.
  RankEnd read_page(const Child& child) const {
    const RankStatus& status = page(child.index).status;
    const auto plugin = static_cast<size_t>(status.plugin.load());
    return {
        .rank = plan_.topology.rank(child.index),
        .frozen = child.watchdog.is_frozen(),
        .stopped = child.stopped,
        .returned = page(child.index).returned,
        .failed_at_ns = status.failed_at_ns,
        .failure = {status.failure.data(), ::strnlen(status.failure.data(), status.failure.size())},
        .plugin = plugin < plan_.plugins.size() ? plan_.plugins[plugin].manifest().name : "",
        .activity = status.activity,
        .step = status.step,
        .epoch = status.epoch,
        .samples = status.samples,
        .planned_steps = status.planned_steps,
        .began = status.began};
  }

  const Plan& plan_;
  RunDirectory& directory_;
  const StopSignals& signals_;
  FailureNotes& notes_;
  std::chrono::duration<double> timeout_;
  SharedArray<RankPage> pages_;
  sigset_t child_ended_{};
  std::vector<Child> running_;
  std::vector<RankEnd> ends_;
  Clock::time_point deadline_ = Clock::time_point::max();
  bool acknowledged_ = false;
};

}  // namespace

std::vector<RankEnd> supervise_ranks(const Plan& plan, RunDirectory& directory,
                                     Rendezvous rendezvous, const StopSignals& signals,
                                     FailureNotes& notes, const Milestones& milestones) {
  Supervisor supervisor(plan, directory, signals, notes);
  for (int index = 0; index < plan.topology.ranks; ++index) {
    supervisor.start(index, rendezvous);
  }
  // Rank 0 has it now. Left open here, it would go on accepting after that rank had died.
  rendezvous.listener.close();
  if (rendezvous.gate) rendezvous.gate->start_relaying();
  return supervisor.wait(milestones);
}

}  // namespace dshost::host
