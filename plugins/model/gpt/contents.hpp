// What a file without a header appears to hold, going by its bytes. Needs no LibTorch.
#pragma once

#include <cstdint>
#include <string_view>

namespace gpt {

// 64 or 32 if every word of that width is small enough for a token, and otherwise 16.
int64_t apparent_token_bits(std::string_view bytes);

// Whether every float32, or every float64, is a whole number that a token could be.
bool holds_whole_floats(std::string_view bytes);

// Whether it is long enough to tell, and free of the control characters that numbers would bring.
bool holds_text(std::string_view bytes);

}  // namespace gpt
