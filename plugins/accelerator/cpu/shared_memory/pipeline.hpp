// Takes one rank's collectives through their rounds, in the order in which they were started, as
// far as the other ranks allow. It never waits. Any thread may use it.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "board.hpp"
#include "exchange.hpp"

namespace cpu::shared_memory {

struct Members {
  int rank = 0;
  std::vector<int> job_ranks;  // by rank in the group; messages use these

  [[nodiscard]] int size() const { return static_cast<int>(job_ranks.size()); }
  [[nodiscard]] std::string name(int member) const {
    return "rank " + std::to_string(job_ranks.at(member));
  }
};

// A counter of another rank, which must move before this one can.
struct Obstacle {
  int rank;
  const std::atomic<uint64_t>* counter;
  uint64_t needed;

  [[nodiscard]] bool is_cleared() const { return *counter >= needed; }
};

class Pipeline {
 public:
  Pipeline(const Board& board, const Members& members);

  // Returns the number of rounds that must be received for the collective to be done.
  uint64_t push(const Collective& collective);

  // Does all that it can. Returns what is in the way of `goal`, or nothing if that is reached.
  // Throws if it never will be.
  std::optional<Obstacle> advance(uint64_t goal);

  // From now on no tensor is touched, and advance throws this.
  void fail(const std::string& reason);

 private:
  struct Stage {
    Call call;
    std::unique_ptr<Exchange> exchange;
    uint64_t first;  // round
    uint64_t end;
    bool needs_previous;
  };

  void run();
  [[nodiscard]] bool has_something_to_send() const;
  [[nodiscard]] std::optional<Obstacle> find_behind(std::atomic<uint64_t> Seat::* counter,
                                                    uint64_t needed) const;
  [[nodiscard]] std::optional<Obstacle> obstacle_to_sending() const;
  [[nodiscard]] std::optional<Obstacle> obstacle_to_receiving() const;
  void send();
  void receive();

  const Board* board_;
  const Members* members_;
  Seat* own_;

  std::mutex mutex_;
  std::deque<Stage> stages_;  // not yet wholly received
  size_t sending_ = 0;        // index of the first that is not wholly sent
  std::vector<const std::byte*> slots_;
  std::string failure_;
};

}  // namespace cpu::shared_memory
