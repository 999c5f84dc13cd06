// Decides when each block's gradients are reduced, so that all ranks do it in the same order.
#pragma once

#include <map>
#include <vector>

#include "block.hpp"

namespace sharded {

class Reducer {
 public:
  // `blocks` are those of one pass, in the order in which their gradients are expected.
  Reducer(const Layout& layout, std::vector<Block*> blocks);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer() = default;

  [[nodiscard]] const std::vector<Block*>& blocks() const { return blocks_; }

  // While `eager`, a resident block is reduced once it and all before it have their gradients.
  void begin_backward(bool eager);
  // Reduces the resident blocks that this backward pass has not.
  void reduce_resident();
  // One reduction is under way at a time, which bounds the whole gradients in memory.
  void reduce(Block& block);

  // Ends all reductions, and shows the core the gradient of every slice that some rank used.
  void finish(const at::Tensor& tally);

 private:
  void gradient_ready(Block& block, Member& member);

  const Layout* layout_;
  std::vector<Block*> blocks_;
  std::vector<Block*> resident_;
  std::map<const Block*, size_t> ready_;
  size_t next_resident_ = 0;
  bool eager_ = false;
  Block* under_way_ = nullptr;
};

}  // namespace sharded
