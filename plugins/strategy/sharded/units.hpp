// Stage 3: gathers a unit's weights while it runs, forward or backward, and frees them afterwards.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "block.hpp"

namespace sharded {

class Units {
 public:
  // `reduce` is called for each block of a unit whose backward pass is over.
  explicit Units(std::function<void(Block&)> reduce) : reduce_(std::move(reduce)) {}

  void add(Block& block) { blocks_[block.unit()].push_back(&block); }

  void enter(int32_t unit);
  void leave(int32_t unit, std::span<dsh_tensor* const> outputs);
  void end_backward();

  // Makes the unit whole, starts on `next` if there is such a unit, and frees all others.
  void gather(int32_t unit, std::optional<int32_t> next = std::nullopt);
  void release_all() { release_except({}, {}); }

 private:
  void begin_backward_of(int32_t unit);
  void end_backward_of_open_unit();
  void release_except(std::optional<int32_t> first, std::optional<int32_t> second);

  std::function<void(Block&)> reduce_;
  std::map<int32_t, std::vector<Block*>> blocks_;
  std::set<int32_t> gathered_;
  uint64_t first_node_ = 0;  // autograd's number for the first node of the unit now running
  std::optional<int32_t> in_backward_;
};

}  // namespace sharded
