#include "channel.hpp"

#include <sched.h>
#include <xmmintrin.h>

#include <algorithm>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace cpu::shared_memory {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Ranks in step arrive within this of each other, and after it waking up costs little beside it.
constexpr auto kSpin = 1ms;
// From here on a spinner offers its core to any thread that wants it.
constexpr auto kSelfishSpin = 50us;
// After each nap a sleeper calls for stand-ins and looks for the dead.
constexpr auto kFirstNap = 10ms;
constexpr auto kLongestNap = 160ms;

class Counted {
 public:
  explicit Counted(std::atomic<int32_t>& count) : count_(&count) { ++count; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --*count_; }

 private:
  std::atomic<int32_t>* count_;
};

}  // namespace

Channel::Channel(Board board, Members members, Seconds timeout)
    : board_(std::move(board)),
      members_(std::move(members)),
      timeout_(timeout),
      pipeline_(board_, members_),
      stand_in_([this](const std::stop_token& stop) { stand_by(stop); }) {
  present_.wait();
}

Channel::Ticket Channel::start(const Collective& collective) {
  // Written only when it changes, the line stays in the others' caches.
  if (const int core = sched_getcpu(); own().core != core) own().core = core;
  return {collective.call, pipeline_.push(collective)};
}

void Channel::wait(const Ticket& ticket) {
  const Counted waiter(own().waiters);
  while (const std::optional<Obstacle> obstacle = pipeline_.advance(ticket.goal)) {
    if (!spin_until_cleared(*obstacle)) sleep_until_cleared(*obstacle, ticket);
  }
}

bool Channel::shares_its_core() const {
  const int core = sched_getcpu();
  for (int rank = 0; rank < members_.size(); ++rank) {
    if (rank != members_.rank && board_.seat(rank).core == core) return true;
  }
  return false;
}

bool Channel::spin_until_cleared(const Obstacle& obstacle) const {
  if (shares_its_core()) return false;
  for (const Clock::time_point start = Clock::now(); !obstacle.is_cleared();) {
    const Clock::duration spun = Clock::now() - start;
    if (spun > kSpin) return false;
    if (spun > kSelfishSpin) sched_yield();
    _mm_pause();
  }
  return true;
}

bool Channel::nap(const Obstacle& obstacle, std::chrono::nanoseconds limit) const {
  Bell& bell = board_.seat(obstacle.rank).moved;
  const Clock::time_point end = Clock::now() + limit;
  while (!obstacle.is_cleared()) {
    const Clock::duration left = end - Clock::now();
    if (left <= 0ns) return false;
    const uint32_t heard = bell.listen();
    if (!obstacle.is_cleared()) bell.sleep(heard, left);
  }
  return true;
}

void Channel::sleep_until_cleared(const Obstacle& obstacle, const Ticket& ticket) {
  // Naps are counted, not the clock, so that a job that was suspended as a whole goes on.
  Seconds slept{0};
  for (auto length = kFirstNap; !nap(obstacle, length);
       length = std::min(2 * length, kLongestNap)) {
    slept += length;
    std::string failure = report_of_death(ticket);
    if (failure.empty() && slept >= timeout_) failure = report_of_timeout(obstacle, ticket);
    if (!failure.empty()) return pipeline_.fail(failure);
    summon_stand_ins(ticket.goal);
  }
}

// A rank that has sent all its rounds is free to go.
std::string Channel::report_of_death(const Ticket& ticket) const {
  for (int rank = 0; rank < members_.size(); ++rank) {
    Seat& seat = board_.seat(rank);
    if (seat.presence.is_held() || seat.sent >= ticket.goal) continue;
    return members_.name(rank) + " ended before it had done its part in " + describe(ticket.call);
  }
  return {};
}

std::string Channel::report_of_timeout(const Obstacle& obstacle, const Ticket& ticket) const {
  // The rank in the way may itself be waiting for one that has not come, or has stopped half way.
  std::string absent;
  int slowest = obstacle.rank;
  for (int rank = 0; rank < members_.size(); ++rank) {
    const Seat& seat = board_.seat(rank);
    if (seat.started < ticket.goal) absent += (absent.empty() ? "" : ", ") + members_.name(rank);
    if (seat.received < board_.seat(slowest).received) slowest = rank;
  }
  std::ostringstream text;
  text << "Timed out after " << timeout_.count() << " s (--timeout) waiting for "
       << (absent.empty() ? members_.name(slowest) + " to finish " : absent + " to start ")
       << describe(ticket.call);
  return text.str();
}

void Channel::summon_stand_ins(uint64_t goal) const {
  for (int rank = 0; rank < members_.size(); ++rank) {
    Seat& seat = board_.seat(rank);
    const uint64_t wanted = std::min<uint64_t>(goal, seat.started);
    if (seat.waiters > 0 || seat.received >= wanted) continue;
    seat.wanted = wanted;
    seat.summons.ring();
  }
}

void Channel::stand_by(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "dshost-stand-in");
  // The lock belongs to a thread, and this is the one that lives exactly as long as the channel.
  const std::scoped_lock presence(own().presence);
  present_.count_down();
  const std::stop_callback wake_up(stop, [this] { own().summons.ring(); });
  while (true) {
    const uint32_t heard = own().summons.listen();
    if (stop.stop_requested()) return;
    if (const uint64_t goal = own().wanted.exchange(0); goal != 0) {
      stand_in(goal);
    } else {
      own().summons.sleep(heard);
    }
  }
}

// It gives up at the first long pause: whoever is waiting calls again, and keeps the time.
void Channel::stand_in(uint64_t goal) {
  try {
    while (const std::optional<Obstacle> obstacle = pipeline_.advance(goal)) {
      if (!nap(*obstacle, kLongestNap)) return;
    }
  } catch (const std::exception& error) {
    pipeline_.fail(error.what());
  }
}

}  // namespace cpu::shared_memory
