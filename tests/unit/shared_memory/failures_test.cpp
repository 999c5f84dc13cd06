#include <fstream>

#include "job.hpp"

namespace cpu::shared_memory {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

std::string failure_of(Channel& channel, const Collective& collective) {
  try {
    channel.wait(channel.start(collective));
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "no failure";
}

TEST(Failures, ATimeoutNamesTheRanksThatNeverCame) {
  Job job(4);
  job.run([&](int rank) {
    const auto channel = job.connect(Channel::Seconds(0.25));
    std::vector<float> values(5);
    if (rank == 0) {
      EXPECT_EQ(failure_of(*channel, sum_of(values)),
                "Timed out after 0.25 s (--timeout) waiting for rank 11, rank 12, rank 13 to start "
                "an all-reduce of 5 float32 values");
    }
    job.barrier();
  });
}

TEST(Failures, ATimeoutNamesARankThatFrozeHalfWay) {
  Job job(2);
  job.run([&](int rank) {
    const auto channel = job.connect(Channel::Seconds(0.25));
    std::vector<float> values(kBeyondTheRing);
    std::vector<float> process{rank == 1 ? static_cast<float>(getpid()) : 0};
    const Channel::Ticket introduction = channel->start(sum_of(process));
    job.barrier();
    channel->wait(introduction);
    if (rank == 1) (void)channel->start(sum_of(values));
    job.barrier();
    if (rank == 0) {
      // It is stopped for certain only once it has taken the signal, which the system shows.
      const auto frozen = static_cast<pid_t>(process[0]);
      kill(frozen, SIGSTOP);
      const std::string stat = "/proc/" + std::to_string(frozen) + "/stat";
      for (std::string line; line.find(") T ") == std::string::npos; usleep(1000)) {
        std::getline(std::ifstream(stat), line);
      }
      EXPECT_THAT(failure_of(*channel, sum_of(values)), HasSubstr("waiting for rank 11 to finish"));
      kill(frozen, SIGCONT);
    }
    job.barrier();
    Job::leave();
  });
}

TEST(Failures, AKilledRankIsNamedWithoutTheTimeout) {
  for (const int victim : {0, 1}) {
    Job job(2);
    const auto body = [&](int rank) {
      const auto channel = job.connect();
      std::vector<float> values(kBeyondTheRing);
      if (rank == victim) (void)channel->start(sum_of(values));
      job.barrier();
      if (rank == victim) raise(SIGKILL);
      // The victim's stand-in may yet finish the first, but the second was never started.
      (void)channel->start(sum_of(values));
      std::vector<float> more(1);
      EXPECT_THAT(failure_of(*channel, sum_of(more)),
                  HasSubstr("rank 1" + std::to_string(victim) + " ended before it had done"));
    };
    job.run(body, victim);
  }
}

TEST(Failures, ARankMayEndOnceItHasSentItsPart) {
  Job job(3);
  job.run([&](int rank) {
    const auto channel = job.connect();
    std::vector<float> values(3, 1);
    if (rank == 1) usleep(300'000);  // rank 0 looks for the dead meanwhile
    const Channel::Ticket ticket = channel->start(sum_of(values));
    if (rank == 2) Job::leave();
    channel->wait(ticket);
    EXPECT_THAT(values, Each(3));
  });
}

TEST(Failures, RanksThatDisagreeAllFailAndKeepTheirValues) {
  const Call usual{Operation::kBroadcast, Element::kFloat32, 0, 24};
  const std::vector<std::pair<Call, std::string>> others{
      {{Operation::kSum, Element::kFloat32, 0, 24}, "an all-reduce of 6 float32 values"},
      {{Operation::kBroadcast, Element::kInt32, 0, 24}, "a broadcast of 6 32-bit integers"},
      {{Operation::kBroadcast, Element::kFloat32, 1, 24},
       "a broadcast of 6 float32 values from root 1"},
      {{Operation::kBroadcast, Element::kFloat32, 0, 0}, "a broadcast of 0 float32 values"},
      {{Operation::kSum, Element::kFloat32, 0, 4 * kBeyondTheRing},
       "an all-reduce of 1572871 float32"}};
  for (const auto& other : others) {
    Job job(3);
    job.run([&](int rank) {
      const auto channel = job.connect();
      std::vector<float> values(kBeyondTheRing, static_cast<float>(rank));
      const std::string failure =
          failure_of(*channel, {rank == 2 ? other.first : usual, values.data()});
      EXPECT_THAT(failure, AllOf(HasSubstr("rank 10 started a broadcast of 6 float32 values"),
                                 HasSubstr("rank 12 " + other.second)));
      EXPECT_EQ(failure_of(*channel, sum_of(values)), failure);
      EXPECT_EQ(std::ranges::count(values, static_cast<float>(rank)), kBeyondTheRing);
      job.barrier();
    });
  }
}

}  // namespace
}  // namespace cpu::shared_memory
