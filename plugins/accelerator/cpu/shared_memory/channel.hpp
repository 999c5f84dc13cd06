// One rank's end of a group's collectives through shared memory.
//
// The threads that start and wait do the work, so nothing competes with them for a core. A rank may
// however start a collective and then block elsewhere, on a peer that is waiting for it. So each
// has a stand-in: a thread that sleeps until a peer, tired of waiting, calls it to carry on.
#pragma once

#include <chrono>
#include <cstdint>
#include <latch>
#include <stop_token>
#include <string>
#include <thread>

#include "board.hpp"
#include "pipeline.hpp"

namespace cpu::shared_memory {

class Channel {
 public:
  using Seconds = std::chrono::duration<double>;

  struct Ticket {
    Call call;
    uint64_t goal = 0;
  };

  // No collective may start until every rank has its channel.
  Channel(Board board, Members members, Seconds timeout);

  // Any thread may call these. The memory must stay until `wait` has returned or thrown. Once it
  // has thrown, so will every collective that is not yet done.
  [[nodiscard]] Ticket start(const Collective& collective);
  void wait(const Ticket& ticket);

  [[nodiscard]] Segment& segment() { return board_.segment(); }

 private:
  [[nodiscard]] Seat& own() const { return board_.seat(members_.rank); }
  [[nodiscard]] bool shares_its_core() const;
  [[nodiscard]] bool spin_until_cleared(const Obstacle& obstacle) const;
  [[nodiscard]] bool nap(const Obstacle& obstacle, std::chrono::nanoseconds limit) const;
  void sleep_until_cleared(const Obstacle& obstacle, const Ticket& ticket);
  [[nodiscard]] std::string report_of_death(const Ticket& ticket) const;
  [[nodiscard]] std::string report_of_timeout(const Obstacle& obstacle, const Ticket& ticket) const;

  void summon_stand_ins(uint64_t goal) const;
  void stand_by(const std::stop_token& stop);
  void stand_in(uint64_t goal);

  Board board_;
  Members members_;
  Seconds timeout_;
  Pipeline pipeline_;
  std::latch present_{1};
  std::jthread stand_in_;
};

}  // namespace cpu::shared_memory
