// Runs a test's body in one forked process a rank.
#pragma once

#include <gmock/gmock.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <functional>
#include <vector>

#include "plugins/accelerator/cpu/shared_memory/meeting.hpp"

namespace cpu::shared_memory {

inline constexpr Channel::Seconds kPatience{100};
// So that a message with a rank's place in the group, not in the job, would be found out.
inline constexpr int kFirstJobRank = 10;

class Job {
 public:
  explicit Job(int ranks)
      : ranks_(ranks),
        shared_(static_cast<Shared*>(mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE,
                                          MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared_->barrier, &attributes, ranks);
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { munmap(shared_, sizeof(Shared)); }

  // Every rank must pass its checks, but for `victim`, which must be killed.
  void run(const std::function<void(int rank)>& body, int victim = -1) {
    std::fflush(nullptr);
    std::vector<pid_t> processes;
    for (rank_ = 0; rank_ < ranks_; ++rank_) {
      processes.push_back(fork());
      if (processes.back() != 0) continue;
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      EXPECT_NO_THROW(body(rank_));
      leave();
    }
    for (int rank = 0; rank < ranks_; ++rank) {
      int status = -1;
      waitpid(processes[rank], &status, 0);
      EXPECT_EQ(status, rank == victim ? SIGKILL : 0) << "rank " << rank;
    }
  }

  [[noreturn]] static void leave() {
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }

  // It stands for any call that blocks outside the channel, such as one of Gloo's.
  void barrier() { pthread_barrier_wait(&shared_->barrier); }

  Outcome attend(Wish wish = Wish::kIfPossible, int node = 0,
                 Channel::Seconds timeout = kPatience) {
    return meet({kFirstJobRank + rank_, node, wish}, rank_, ranks_, timeout,
                [&](std::span<std::byte> all, std::span<std::byte> mine) {
                  std::ranges::copy(mine, &shared_->table.at(rank_ * mine.size()));
                  barrier();
                  std::copy_n(shared_->table.begin(), all.size(), all.begin());
                  barrier();
                });
  }

  std::unique_ptr<Channel> connect(Channel::Seconds timeout = kPatience) {
    Outcome outcome = attend(Wish::kIfPossible, 0, timeout);
    if (!outcome.channel) throw std::runtime_error(outcome.hindrance);
    return std::move(outcome.channel);
  }

 private:
  struct Shared {
    pthread_barrier_t barrier;
    std::array<std::byte, 8192> table;
  };

  int ranks_;
  int rank_ = 0;
  Shared* shared_;
};

inline Collective sum_of(std::vector<float>& values) {
  return {{Operation::kSum, Element::kFloat32, 0, values.size() * sizeof(float)}, values.data()};
}

// More than a rank can send before the others must read.
inline constexpr size_t kBeyondTheRing = kSlots * kSlotBytes / sizeof(float) * 3 / 2 + 7;

}  // namespace cpu::shared_memory
