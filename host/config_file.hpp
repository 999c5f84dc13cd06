// --config FILE: JSON, flat or nested, with comments.
#pragma once

#include <filesystem>
#include <string_view>

#include "host/layers.hpp"

namespace dshost::host {

inline constexpr size_t kMaxConfigBytes = size_t{1} << 20;

// Values keep the text that they were written with, so they are read exactly as flags are.
Layer parse_config(std::string_view text, const std::filesystem::path& file);

Layer read_config(const std::filesystem::path& file);

}  // namespace dshost::host
