#include "pipeline.hpp"

#include <stdexcept>
#include <utility>

namespace cpu::shared_memory {

Pipeline::Pipeline(const Board& board, const Members& members)
    : board_(&board), members_(&members), own_(&board.seat(members.rank)), slots_(members.size()) {}

uint64_t Pipeline::push(const Collective& collective) {
  auto exchanges = plan(collective, members_->rank, members_->size());
  const std::scoped_lock lock(mutex_);
  if (!failure_.empty()) throw std::runtime_error(failure_);
  const uint64_t start = own_->started;
  uint64_t end = start;
  for (auto& exchange : exchanges) {
    const uint64_t first = std::exchange(end, end + exchange->rounds());
    stages_.push_back({collective.call, std::move(exchange), first, end, first != start});
  }
  own_->started = end;
  run();
  return end;
}

std::optional<Obstacle> Pipeline::advance(uint64_t goal) {
  const std::scoped_lock lock(mutex_);
  while (true) {
    run();
    if (own_->received >= goal) return std::nullopt;
    if (!failure_.empty()) throw std::runtime_error(failure_);
    // Nobody can need a later round of this rank before the oldest open one is complete.
    auto obstacle = own_->sent > own_->received ? obstacle_to_receiving() : obstacle_to_sending();
    if (obstacle) return obstacle;
  }
}

void Pipeline::fail(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) failure_ = reason;
}

// Sending comes first, because it lets the others go on.
void Pipeline::run() {
  while (failure_.empty()) {
    if (has_something_to_send() && !obstacle_to_sending()) {
      send();
    } else if (own_->sent > own_->received && !obstacle_to_receiving()) {
      receive();
    } else {
      return;
    }
  }
}

bool Pipeline::has_something_to_send() const {
  if (sending_ == stages_.size() || own_->sent - own_->received == kSlots) return false;
  return sending_ == 0 || !stages_[sending_].needs_previous;
}

std::optional<Obstacle> Pipeline::find_behind(std::atomic<uint64_t> Seat::* counter,
                                              uint64_t needed) const {
  for (int rank = 0; rank < members_->size(); ++rank) {
    const Obstacle obstacle{rank, &(board_->seat(rank).*counter), needed};
    if (!obstacle.is_cleared()) return obstacle;
  }
  return std::nullopt;
}

// A slot is free once everybody has received the round that last used it.
std::optional<Obstacle> Pipeline::obstacle_to_sending() const {
  const uint64_t round = own_->sent;
  return round < kSlots ? std::nullopt : find_behind(&Seat::received, round - kSlots + 1);
}

std::optional<Obstacle> Pipeline::obstacle_to_receiving() const {
  return find_behind(&Seat::sent, own_->received + 1);
}

void Pipeline::send() {
  const uint64_t round = own_->sent;
  const Stage& stage = stages_[sending_];
  own_->calls[round % kSlots] = stage.call;
  stage.exchange->send(round - stage.first, board_->slot(members_->rank, round));
  if (round + 1 == stage.end) ++sending_;
  own_->sent = round + 1;
  own_->moved.ring();
}

void Pipeline::receive() {
  const uint64_t round = own_->received;
  const Call& first_call = board_->seat(0).calls[round % kSlots];
  for (int rank = 0; rank < members_->size(); ++rank) {
    const Call& call = board_->seat(rank).calls[round % kSlots];
    if (call != first_call) {
      failure_ = "ranks disagree: " + members_->name(0) + " started " + describe(first_call) +
                 ", and " + members_->name(rank) + " " + describe(call) +
                 "; all ranks must start the same collectives in the same order";
      return;
    }
    slots_[rank] = board_->slot(rank, round);
  }

  const Stage& stage = stages_.front();
  stage.exchange->receive(round - stage.first, slots_);
  if (round + 1 == stage.end) {
    stages_.pop_front();
    --sending_;
  }
  own_->received = round + 1;
  own_->moved.ring();
}

}  // namespace cpu::shared_memory
