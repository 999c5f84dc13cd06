// Activation recomputation. What a unit saves for its backward pass is dropped, and made again by
// running the unit a second time when backward first asks for it. The autograd graph stays as it
// is, so strategies notice nothing and gradients are the same to the bit.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace dshost {

class Recomputation {
 public:
  // Must come before the first backward pass. WeightCasts needs it too.
  static void install();

  // From here to the end of this object's life, tensors that autograd saves on this thread are
  // dropped. `replay` must save the same ones again; it gets the generators' present state.
  Recomputation(at::Device device, at::ScalarType compute_type, std::function<void()> replay);
  Recomputation(const Recomputation&) = delete;
  Recomputation& operator=(const Recomputation&) = delete;
  ~Recomputation();
};

}  // namespace dshost
