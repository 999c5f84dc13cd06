#include "reducer.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <dshost/sdk/gradients.hpp>

namespace sharded {

Reducer::Reducer(const Layout& layout, std::vector<Block*> blocks)
    : layout_(&layout), blocks_(std::move(blocks)) {
  for (Block* block : blocks_) {
    if (block->is_resident()) resident_.push_back(block);
    for (Member& member : block->members()) {
      dshost::on_gradient(member.tensor,
                          [this, block, &member] { gradient_ready(*block, member); });
    }
  }
}

void Reducer::begin_backward(bool eager) {
  eager_ = eager;
  ready_.clear();
  next_resident_ = 0;
}

void Reducer::gradient_ready(Block& block, Member& member) {
  block.gradient_ready(member);
  ++ready_[&block];
  const auto is_complete = [&](Block* next) { return ready_[next] == next->members().size(); };
  while (eager_ && next_resident_ < resident_.size() && is_complete(resident_[next_resident_])) {
    reduce(*resident_[next_resident_++]);
  }
}

void Reducer::reduce_resident() {
  while (next_resident_ < resident_.size()) reduce(*resident_[next_resident_++]);
}

void Reducer::reduce(Block& block) {
  if (under_way_ != nullptr) under_way_->finish_reduce();
  block.start_reduce();
  under_way_ = &block;
}

void Reducer::finish(const at::Tensor& tally) {
  std::vector<float> used;
  for (Block* block : blocks_) {
    if (block->holds_gradients()) {
      throw std::logic_error(
          "a parameter got a gradient after the gradients of its unit (its block of layers) were "
          "sent; use a unit's parameters only inside that unit's forward pass");
    }
    for (const Member& member : block->members()) used.push_back(member.used ? 1 : 0);
  }
  // A rank that used every weight knows the outcome, and need not wait for a GPU either way.
  const bool all_used = std::ranges::find(used, 0.0F) == used.end();
  const at::Tensor shared = at::cat(
      {tally, all_used ? tally.new_ones({std::ssize(used)}) : at::tensor(used).to(tally.device())});
  dshost::Group::Work sharing = layout_->world.sum(shared);

  if (under_way_ != nullptr) std::exchange(under_way_, nullptr)->finish_reduce();
  if (layout_->replicas.size() > 1) {
    std::vector<dshost::Group::Work> sums;
    sums.reserve(blocks_.size());
    for (Block* block : blocks_) sums.push_back(block->sum_over_replicas());
    for (dshost::Group::Work& sum : sums) sum.wait();
  }
  sharing.wait();
  tally.copy_(shared.narrow(0, 0, tally.numel()));

  const at::Tensor totals = all_used ? at::Tensor() : shared.cpu();
  const float* users = all_used ? used.data() : totals.const_data_ptr<float>() + tally.numel();
  for (Block* block : blocks_) {
    for (Member& member : block->members()) {
      if (*users++ > 0) block->publish_gradient(member);
    }
  }
  begin_backward(false);
}

}  // namespace sharded
