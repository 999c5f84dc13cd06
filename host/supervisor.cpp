#include "host/supervisor.hpp"

#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "host/log.hpp"
#include "host/rank.hpp"

namespace dshost::host {
namespace {

using Clock = std::chrono::steady_clock;

// After one rank has fallen, the others get this long to notice and flush.
constexpr std::chrono::seconds kGrace{2};

// What a rank notes in shared memory wakes nobody, so the launcher looks this often.
constexpr timespec kLookInterval{.tv_sec = 0, .tv_nsec = 200'000'000};

class Supervisor {
 public:
  Supervisor(const Plan& plan, const StopSignals& signals)
      : plan_(plan), signals_(signals), pages_(static_cast<size_t>(plan.topology.ranks)) {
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

  void start(int index, RunDirectory& directory, Rendezvous& rendezvous) {
    std::fflush(nullptr);
    const pid_t launcher = ::getpid();
    const pid_t pid = ::fork();
    if (pid < 0) throw_errno("cannot start a rank");
    if (pid == 0) {
      die_with_parent(launcher);
      ::sigprocmask(SIG_UNBLOCK, &child_ended_, nullptr);
      directory.close_lock();
      run_rank({plan_, directory, rendezvous, signals_.first(), index, page(index)});
    }
    running_.push_back({pid, index});
  }

  std::vector<RankEnd> wait() {
    while (!running_.empty() && !signals_.must_quit() && Clock::now() < deadline_) {
      ::sigtimedwait(&child_ended_, nullptr, &kLookInterval);
      std::erase_if(running_,
                    [&](const Child& child) { return reap(child, /*was_killed=*/false); });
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
  };

  RankPage& page(int index) const { return pages_[static_cast<size_t>(index)]; }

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
    if (!std::ranges::all_of(ends_, &RankEnd::is_orderly)) {
      deadline_ = std::min(deadline_, Clock::now() + kGrace);
    } else if (!ends_.empty() || std::ranges::any_of(running_, has_failed)) {
      // No rank waits for one that hangs on its way out, so the launcher must.
      const std::chrono::duration<double> timeout(std::get<double>(plan_.settings["timeout"]));
      deadline_ =
          std::min(deadline_, Clock::now() + kGrace + std::chrono::ceil<Clock::duration>(timeout));
    }
  }

  void kill_all() {
    for (const Child& child : running_) ::kill(child.pid, SIGKILL);
    for (const Child& child : running_) reap(child, /*was_killed=*/true);
    running_.clear();
  }

  bool reap(const Child& child, bool was_killed) {
    int status = 0;
    if (::waitpid(child.pid, &status, was_killed ? 0 : WNOHANG) == 0) return false;
    RankEnd end = read_page(child.index);
    end.exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
    end.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    end.killed = was_killed && end.signal == SIGKILL;
    ends_.push_back(std::move(end));
    return true;
  }

  // A crashing rank may have written anything there.
  RankEnd read_page(int index) const {
    const RankStatus& status = page(index).status;
    const auto plugin = static_cast<size_t>(status.plugin.load());
    return {
        .rank = plan_.topology.rank(index),
        .returned = page(index).returned,
        .failed_at_ns = status.failed_at_ns,
        .failure = {status.failure.data(), ::strnlen(status.failure.data(), status.failure.size())},
        .plugin = plugin < plan_.plugins.size() ? plan_.plugins[plugin].manifest().name : "",
        .activity = status.activity,
        .step = status.step,
        .epoch = status.epoch,
        .samples = status.samples,
        .began = status.began};
  }

  const Plan& plan_;
  const StopSignals& signals_;
  SharedArray<RankPage> pages_;
  sigset_t child_ended_{};
  std::vector<Child> running_;
  std::vector<RankEnd> ends_;
  Clock::time_point deadline_ = Clock::time_point::max();
  bool acknowledged_ = false;
};

}  // namespace

std::vector<RankEnd> supervise_ranks(const Plan& plan, RunDirectory& directory,
                                     Rendezvous rendezvous, const StopSignals& signals) {
  Supervisor supervisor(plan, signals);
  for (int index = 0; index < plan.topology.ranks; ++index) {
    supervisor.start(index, directory, rendezvous);
  }
  // Rank 0 has it now. Left open here, it would go on accepting after that rank had died.
  rendezvous.listener.close();
  return supervisor.wait();
}

}  // namespace dshost::host
