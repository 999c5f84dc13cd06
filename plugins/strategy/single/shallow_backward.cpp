#include "shallow_backward.hpp"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <functional>

namespace single {
namespace {

using torch::autograd::Edge;
using torch::autograd::Node;

bool has_hooks(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty() || !node.post_hooks().empty();
}

}  // namespace

bool is_shallow(const at::Tensor& loss) {
  Node* root = loss.grad_fn().get();
  if (!loss.is_cpu() || root == nullptr || root->num_inputs() != 1 || has_hooks(*root))
    return false;
  c10::SmallVector<const Node*, 32> ends;
  for (const Edge& edge : root->next_edges()) {
    if (!edge.is_valid()) continue;
    auto* end = dynamic_cast<torch::autograd::AccumulateGrad*>(edge.function.get());
    if (end == nullptr || !end->variable.is_cpu() || has_hooks(*end)) return false;
    ends.push_back(end);
  }
  // The engine sums what meets at one parameter before it adds that to the gradient.
  std::ranges::sort(ends);
  return std::ranges::adjacent_find(ends) == ends.end();
}

void run_shallow_backward(const at::Tensor& loss, const at::Tensor& seed) {
  const at::NoGradGuard no_second_order;
  Node& root = *loss.grad_fn();
  torch::autograd::variable_list gradients = root({seed});
  torch::autograd::validate_outputs(root.next_edges(), gradients, std::identity());
  root.release_variables();
  for (size_t i = 0; i < gradients.size(); ++i) {
    const Edge& edge = root.next_edge(i);
    if (!edge.is_valid()) continue;
    // Its only owner can keep it without a copy.
    torch::autograd::variable_list gradient;
    gradient.push_back(std::move(gradients[i]));
    (*edge.function)(std::move(gradient));
  }
}

}  // namespace single
