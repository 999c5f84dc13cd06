// The backward pass of a loss that lies one node away from its parameters, as an exported model's
// does. Autograd's engine would schedule a task for each parameter, which takes a twentieth of a
// small model's step.
#pragma once

#include <ATen/core/Tensor.h>

namespace single {

// On the CPU, and without hooks, which are the engine's to call.
bool is_shallow(const at::Tensor& loss);

// Does what loss.backward(seed) does, for a shallow loss and a seed of its shape and type.
void run_shallow_backward(const at::Tensor& loss, const at::Tensor& seed);

}  // namespace single
