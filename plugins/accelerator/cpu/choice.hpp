// Which kernels a run uses. That rests on the options and the processor's identity, never on a
// timing, so that a run rounds the same way every time.
#pragma once

#include <dshost/sdk/host.hpp>
#include <string>

#include "operators/operators.hpp"

namespace cpu {

Choice choose_kernels(dshost::Host host);

// To follow the name of LibTorch's instruction set, in the accelerator's description.
std::string describe_kernels(Choice choice);

}  // namespace cpu
