#include "board.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <memory>
#include <system_error>
#include <utility>

namespace cpu::shared_memory {
namespace {

static_assert(std::atomic<uint64_t>::is_always_lock_free);

// std::atomic's own wait reaches only the threads of one process, and has no time limit.
void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, const timespec* limit) {
  syscall(SYS_futex, &word, operation, value, limit, nullptr, 0);
}

}  // namespace

void Bell::sleep(uint32_t heard) { futex(state_, FUTEX_WAIT, heard, nullptr); }

void Bell::sleep(uint32_t heard, std::chrono::nanoseconds limit) {
  const timespec time{.tv_sec = limit.count() / std::nano::den,
                      .tv_nsec = limit.count() % std::nano::den};
  futex(state_, FUTEX_WAIT, heard, &time);
}

void Bell::ring() {
  uint32_t state = state_;
  if ((state & kListening) != 0 && state_.compare_exchange_strong(state, state + 1)) {
    futex(state_, FUTEX_WAKE, INT_MAX, nullptr);
  }
}

Presence::Presence() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  const int error = pthread_mutex_init(&mutex_, &attributes);
  pthread_mutexattr_destroy(&attributes);
  if (error != 0)
    throw std::system_error(error, std::generic_category(), "cannot make a mutex in shared memory");
}

bool Presence::is_held() {
  const int result = pthread_mutex_trylock(&mutex_);
  if (result == EBUSY) return true;
  if (result == EOWNERDEAD) pthread_mutex_consistent(&mutex_);
  unlock();
  return false;
}

Board::Board(Segment segment, int rank, int ranks) : segment_(std::move(segment)), ranks_(ranks) {
  segment_.reserve(rank * sizeof(Seat), sizeof(Seat));
  // By its writer, so that the pages lie on the writer's NUMA node.
  segment_.reserve(ring_offset(rank, ranks), kSlots * kSlotBytes);
  std::construct_at(&seat(rank));
}

size_t Board::ring_offset(int rank, int ranks) {
  constexpr size_t kPage = 4096;
  const size_t seats = (ranks * sizeof(Seat) + kPage - 1) / kPage * kPage;
  return seats + rank * kSlots * kSlotBytes;
}

}  // namespace cpu::shared_memory
