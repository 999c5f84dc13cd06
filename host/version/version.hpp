// What the build knows and no manifest says.
#pragma once

#include <string_view>

namespace dshost::host {

// "13.0", or empty if this dshost was built on a LibTorch without CUDA.
std::string_view cuda_version();

}  // namespace dshost::host
