// Asks the CUDA driver, so that the plugin need not link LibTorch's CUDA half.
#pragma once

#include <string>

namespace exported {

// Such as "9.0". The accelerator must have started CUDA.
std::string compute_capability(int device_index);

}  // namespace exported
