// --config FILE: YAML, JSON or a table of keys and values.
#pragma once

#include <filesystem>
#include <string_view>

#include "host/config/layers.hpp"

namespace dshost::host {

inline constexpr size_t kMaxConfigBytes = size_t{1} << 20;

// Values keep the text that they were written with, so that the option's type decides their reading
// and not the format's guess. The file's extension gives the format.
Layer parse_config(std::string_view text, const std::filesystem::path& file,
                   Source source = Source::kFile);

Layer read_config(const std::filesystem::path& file, Source source = Source::kFile);

}  // namespace dshost::host
