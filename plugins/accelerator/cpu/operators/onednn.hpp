// fp32 matrix products by the system's oneDNN.
#pragma once

#include <string>

#include "../kernels/kernels.hpp"

namespace cpu {

// The operands' rows or columns, and the result's rows, must be consecutive and apart.
void multiply_by_onednn(const Product& product);

std::string onednn_version();

}  // namespace cpu
