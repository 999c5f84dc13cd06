#include "units.hpp"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

namespace sharded {
namespace {

class BeforeNode : public torch::autograd::FunctionPreHook {
 public:
  explicit BeforeNode(std::function<void()> action) : action_(std::move(action)) {}

  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& gradients) override {
    action_();
    return gradients;
  }

 private:
  std::function<void()> action_;
};

}  // namespace

void Units::enter(int32_t unit) {
  gather(unit, unit + 1);
  first_node_ = at::sequence_number::peek();
}

// The unit stays whole until another is needed, which spares the last one a second gather.
void Units::leave(int32_t unit, std::span<dsh_tensor* const> outputs) {
  for (dsh_tensor* handle : outputs) {
    const at::Tensor output = dshost::borrow(handle);
    if (!output.defined()) continue;
    // Backward passes a view's own node by if the view is later changed in place.
    for (const at::Tensor& tensor :
         {output, output.is_view() ? at::Tensor(output._base()) : output}) {
      const auto& node = tensor.grad_fn();
      if (!node || node->sequence_nr() < first_node_) continue;
      node->add_pre_hook(std::make_unique<BeforeNode>([this, unit] { begin_backward_of(unit); }));
    }
  }
}

// Autograd runs later nodes first, so when it reaches one unit it is done with the one before. That
// moment is the same on every rank, which a count of gradients is not if ranks use different
// weights.
void Units::begin_backward_of(int32_t unit) {
  if (in_backward_ == unit) return;
  end_backward_of_open_unit();
  gather(unit, unit - 1);
  in_backward_ = unit;
}

void Units::end_backward() {
  end_backward_of_open_unit();
  release_all();
}

void Units::end_backward_of_open_unit() {
  if (!in_backward_) return;
  for (Block* block : blocks_[*std::exchange(in_backward_, std::nullopt)]) {
    block->release();
    reduce_(*block);
  }
}

void Units::gather(int32_t unit, std::optional<int32_t> next) {
  release_except(unit, next);
  for (const int32_t wanted : {unit, next.value_or(unit)}) {
    for (Block* block : blocks_[wanted]) block->start_gather();
    gathered_.insert(wanted);
  }
  for (Block* block : blocks_[unit]) block->finish_gather();
}

void Units::release_except(std::optional<int32_t> first, std::optional<int32_t> second) {
  std::erase_if(gathered_, [&](int32_t unit) {
    if (unit == first || unit == second) return false;
    for (Block* block : blocks_[unit]) block->release();
    return true;
  });
}

}  // namespace sharded
