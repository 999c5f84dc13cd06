#include <sched.h>

#include <deque>
#include <future>
#include <numeric>
#include <random>

#include "job.hpp"

namespace cpu::shared_memory {
namespace {

// One collective on whole numbers, whose result any rank can work out alone.
class Case {
 public:
  Case(Operation operation, size_t part, int root, bool in_place, int rank, int ranks)
      : operation_(operation), part_(part), root_(root), rank_(rank), ranks_(ranks) {
    const bool has_parts =
        operation == Operation::kAllGather || operation == Operation::kSumScatter;
    count_ = has_parts ? part * ranks : part;
    whole_.assign(count_ + 1, kFence);
    for (size_t i = 0; i < count_; ++i) whole_[i] = value(rank, i);
    if (!has_parts) return;
    apart_.assign(part + 1, kFence);
    mine_ = in_place ? &whole_[rank * part] : apart_.data();
    std::copy_n(&whole_[rank * part], part, apart_.begin());
    if (operation == Operation::kAllGather && !in_place) std::fill_n(whole_.begin(), count_, 0);
  }

  void start(Channel& channel) {
    const int root = operation_ == Operation::kBroadcast ? root_ : 0;
    ticket_ =
        channel.start({{operation_, Element::kInt32, root, count_ * 4}, whole_.data(), mine_});
  }

  void finish(Channel& channel) const {
    channel.wait(ticket_);
    const bool scatters = operation_ == Operation::kSumScatter;
    const uint32_t* result = scatters ? mine_ : whole_.data();
    for (size_t i = 0, end = scatters ? part_ : count_; i < end; ++i) {
      if (result[i] != expected(i)) FAIL() << describe(ticket_.call) << " is wrong at " << i;
    }
    EXPECT_EQ(whole_.back(), kFence);
    EXPECT_TRUE(apart_.empty() || apart_.back() == kFence);
  }

 private:
  static constexpr uint32_t kFence = 0xfe11ce;

  // The size takes part, so that what an earlier collective left in a slot cannot pass.
  [[nodiscard]] uint32_t unit(size_t index) const { return (index + part_ + 1) * 2654435761U; }
  [[nodiscard]] uint32_t value(size_t rank, size_t index) const { return unit(index) << rank; }

  [[nodiscard]] uint32_t expected(size_t index) const {
    if (operation_ == Operation::kBroadcast) return value(root_, index);
    if (operation_ == Operation::kAllGather) return value(index / part_, index);
    const size_t start = operation_ == Operation::kSumScatter ? rank_ * part_ : 0;
    return unit(start + index) * ((1U << ranks_) - 1);
  }

  Operation operation_;
  size_t part_;
  int root_;
  int rank_;
  int ranks_;
  size_t count_;
  std::vector<uint32_t> whole_;
  std::vector<uint32_t> apart_;
  uint32_t* mine_ = nullptr;
  Channel::Ticket ticket_;
};

constexpr std::array kOperations{Operation::kSum, Operation::kBroadcast, Operation::kAllGather,
                                 Operation::kSumScatter};
constexpr size_t kSlotValues = kSlotBytes / 4;

class Collectives : public testing::TestWithParam<int> {
 protected:
  const int ranks = GetParam();
  Job job{ranks};
};

TEST_P(Collectives, AreRightAtEverySize) {
  job.run([&](int rank) {
    const auto channel = job.connect();
    for (const size_t part : {size_t{0}, size_t{1}, size_t{7}, size_t{1001}, kSlotValues - 1,
                              kSlotValues, kSlotValues + 1, kBeyondTheRing}) {
      for (const Operation operation : kOperations) {
        Case one(operation, part, static_cast<int>(part % ranks), part % 2 == 0, rank, ranks);
        one.start(*channel);
        one.finish(*channel);
      }
    }
  });
}

TEST_P(Collectives, MayBeWaitedForInAnyOrderAndAtAnyTime) {
  job.run([&](int rank) {
    const auto channel = job.connect();
    std::mt19937 common(ranks);
    std::mt19937 own(rank + 100);
    std::vector<std::unique_ptr<Case>> open;
    const auto finish_some = [&](size_t count) {
      std::ranges::shuffle(open, own);
      for (; count > 0; --count, open.pop_back()) open.back()->finish(*channel);
    };
    for (int i = 0; i < 300; ++i) {
      const Operation operation = kOperations.at(common() % 4);
      const size_t part = common() % (i % 20 == 0 ? 6 * kSlotValues : 3000);
      const auto root = static_cast<int>(common() % ranks);
      open.push_back(std::make_unique<Case>(operation, part, root, own() % 2 == 0, rank, ranks));
      open.back()->start(*channel);
      if (own() % (2 + 20 * rank) == 0) finish_some(own() % (open.size() + 1));
    }
    finish_some(open.size());
  });
}

TEST_P(Collectives, FinishThoughTheOtherRanksBlockElsewhere) {
  job.run([&](int rank) {
    const auto channel = job.connect();
    for (const Operation operation : kOperations) {
      Case large(operation, kBeyondTheRing, 0, true, rank, ranks);
      const bool is_last = rank == ranks - 1;
      if (!is_last) large.start(*channel);
      job.barrier();
      if (is_last) {
        large.start(*channel);
        large.finish(*channel);
      }
      job.barrier();
      if (!is_last) large.finish(*channel);
    }
  });
}

TEST_P(Collectives, OfTwoGroupsMayBeWaitedForInOppositeOrders) {
  job.run([&](int rank) {
    const std::array channels{job.connect(), job.connect()};
    std::deque<Case> cases;
    for (const auto& channel : channels) {
      cases.emplace_back(Operation::kSum, kBeyondTheRing, 0, true, rank, ranks).start(*channel);
    }
    for (const int index : {rank % 2, 1 - rank % 2}) cases[index].finish(*channels.at(index));
  });
}

TEST_P(Collectives, MayBeStartedByAThreadThatThenEnds) {
  job.run([&](int rank) {
    const auto channel = std::async(std::launch::async, [&] { return job.connect(); }).get();
    Case large(Operation::kSum, kBeyondTheRing, 0, true, rank, ranks);
    if (rank == 0) usleep(100'000);  // long enough for the others to look for the dead
    std::thread([&] { large.start(*channel); }).join();
    large.finish(*channel);
  });
}

TEST_P(Collectives, WorkOnOneCore) {
  const int core = sched_getcpu();
  job.run([&](int rank) {
    cpu_set_t only{};
    CPU_SET(core, &only);
    ASSERT_EQ(sched_setaffinity(0, sizeof only, &only), 0);
    const auto channel = job.connect();
    for (size_t part = 0; part < 500; ++part) {
      Case small(Operation::kSum, part, 0, true, rank, ranks);
      small.start(*channel);
      small.finish(*channel);
    }
  });
}

TEST_P(Collectives, RoundAlikeOnAllRanksAndEveryTime) {
  job.run([&](int rank) {
    const auto channel = job.connect();
    for (const size_t count : {size_t{1000}, 3 * kSlotValues + 5}) {
      std::mt19937 random(rank);
      std::vector<float> first(count);
      std::ranges::generate(first, [&] { return std::normal_distribution<float>()(random); });
      std::vector<float> second = first;
      channel->wait(channel->start(sum_of(first)));
      usleep(20'000 * (ranks - rank));
      channel->wait(channel->start(sum_of(second)));
      Collective from_rank_0 = sum_of(second);
      from_rank_0.call.operation = Operation::kBroadcast;
      channel->wait(channel->start(from_rank_0));
      EXPECT_TRUE(first == second);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, Collectives, testing::Values(1, 2, 3, 5),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace cpu::shared_memory
