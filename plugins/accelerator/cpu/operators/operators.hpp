// Puts faster kernels behind LibTorch's operators. Each leaves to LibTorch whatever it does not
// cover, errors included, and returns the layout that LibTorch would.
#pragma once

#include <cstdint>
#include <memory>

#include "../kernels/kernels.hpp"

namespace cpu {

enum class Matmul : uint8_t { kLibTorch, kOwn, kOnednn };

struct Choice {
  const Kernels* kernels;  // null for LibTorch's; kOwn needs them
  Matmul matmul;
};

// They stay in place for as long as the result lives.
std::shared_ptr<void> replace_operators(Choice choice);

}  // namespace cpu
