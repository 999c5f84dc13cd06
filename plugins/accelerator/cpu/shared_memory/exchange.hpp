// How each collective is cut into rounds, and what a rank writes and reads in each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "call.hpp"

namespace cpu::shared_memory {

// A run of rounds. Each is sent before it is received, and sending may be several rounds ahead.
class Exchange {
 public:
  using Slots = std::span<const std::byte* const>;  // one round's, by rank

  Exchange() = default;
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

  // At least one, so that ranks compare their calls even if there are no values.
  [[nodiscard]] virtual uint64_t rounds() const = 0;
  virtual void send(uint64_t round, std::byte* slot) = 0;
  virtual void receive(uint64_t round, Slots slots) = 0;
};

// Each exchange sends what the one before it has received.
std::vector<std::unique_ptr<Exchange>> plan(const Collective& collective, int rank, int ranks);

}  // namespace cpu::shared_memory
