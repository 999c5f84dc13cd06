// The arithmetic of collectives.
#pragma once

#include <cstddef>
#include <span>

#include "call.hpp"

namespace cpu::shared_memory {

// Adds the terms element by element, from first to last, and rounds after each as Gloo does.
// The result is the same on every thread and instruction set. `out` may be one of the terms.
void add(Element element, std::span<const std::byte* const> terms, size_t bytes, std::byte* out);

}  // namespace cpu::shared_memory
