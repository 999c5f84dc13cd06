// From a prompt to tokens, and from generated tokens to text. Needs no LibTorch.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "corpus.hpp"

namespace gpt {

// Text, or for Format::kTokens ids between commas or spaces. The result is never empty.
std::vector<int64_t> encode_prompt(std::string_view prompt, Format format, int64_t vocabulary);

// A byte model's continuation as text. That of a model of lines ends with its line.
std::string decode(std::span<const int64_t> tokens, Format format);

}  // namespace gpt
