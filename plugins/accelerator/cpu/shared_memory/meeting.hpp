// How the ranks of a group find out whether they can share memory, and set it up if so.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "channel.hpp"

namespace cpu::shared_memory {

enum class Wish : uint8_t { kNever, kIfPossible, kAlways };

struct Attendee {
  int32_t job_rank = 0;
  int32_t node = 0;  // the same on ranks that the launcher says are on one node
  Wish wish = Wish::kIfPossible;
};

// The same on every rank.
struct Outcome {
  std::unique_ptr<Channel> channel;  // null if they do not share memory
  Wish wish = Wish::kNever;          // the weakest of all
  bool one_node = false;
  std::string hindrance;  // why there is no channel, though all wished for one
};

// Fills `all` with every rank's `mine`, in rank order, by some other way than shared memory.
using AllGather = std::function<void(std::span<std::byte> all, std::span<std::byte> mine)>;

// Collective, whatever this rank's wish.
Outcome meet(const Attendee& self, int rank, int ranks, Channel::Seconds timeout,
             const AllGather& all_gather);

}  // namespace cpu::shared_memory
