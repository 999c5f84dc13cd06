// What lies in a group's segment. Ranks work in rounds: in each, every rank fills the next slot of
// its own ring and then reads those of the others.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include "call.hpp"
#include "segment.hpp"

namespace cpu::shared_memory {

inline constexpr size_t kCacheLine = 64;
inline constexpr size_t kSlots = 16;
inline constexpr size_t kSlotBytes = size_t{256} << 10U;
// A slot must have room for a piece for every other rank.
inline constexpr int kMaxRanks = kSlotBytes / kCacheLine;

// Lets threads of any process sleep until something changes. A sleeper listens, checks its
// condition, and only then sleeps. Ringing is no system call unless somebody listens.
class Bell {
 public:
  [[nodiscard]] uint32_t listen() { return state_.fetch_or(kListening) | kListening; }
  // These may return early.
  void sleep(uint32_t heard);
  void sleep(uint32_t heard, std::chrono::nanoseconds limit);
  void ring();

 private:
  static constexpr uint32_t kListening = 1;  // the other bits count rings

  std::atomic<uint32_t> state_{0};
};

// A lock that a rank holds while it lives. The kernel marks it when its holder dies.
class Presence {
 public:
  Presence();
  void lock() { pthread_mutex_lock(&mutex_); }
  void unlock() { pthread_mutex_unlock(&mutex_); }
  [[nodiscard]] bool is_held();

 private:
  pthread_mutex_t mutex_{};
};

// One rank's state, as the others see it. The counters are of rounds.
struct Seat {
  alignas(kCacheLine) std::atomic<uint64_t> sent{0};
  std::atomic<uint64_t> received{0};
  Bell moved;

  alignas(kCacheLine) std::atomic<int32_t> core{-1};  // where it last started a collective

  alignas(kCacheLine) std::atomic<uint64_t> started{0};
  std::atomic<int32_t> waiters{0};
  std::atomic<uint64_t> wanted{0};  // a peer asks its stand-in to get this far
  Bell summons;
  Presence presence;

  alignas(kCacheLine) std::array<Call, kSlots> calls;  // what each slot belongs to
};

class Board {
 public:
  static size_t bytes_for(int ranks) { return ring_offset(ranks, ranks); }

  // Sets up this rank's seat and ring. Those of the others may be used once they have done so too.
  Board(Segment segment, int rank, int ranks);

  [[nodiscard]] Segment& segment() { return segment_; }
  [[nodiscard]] Seat& seat(int rank) const {
    return reinterpret_cast<Seat*>(segment_.data())[rank];
  }
  [[nodiscard]] std::byte* slot(int rank, uint64_t round) const {
    return segment_.data() + ring_offset(rank, ranks_) + round % kSlots * kSlotBytes;
  }

 private:
  static size_t ring_offset(int rank, int ranks);

  Segment segment_;
  int ranks_;
};

}  // namespace cpu::shared_memory
