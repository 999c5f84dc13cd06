// The formats of a config file. Each takes UTF-8 whose lines end in LF, and throws UsageError.
#pragma once

#include <string_view>

#include "host/config/layer_builder.hpp"

namespace dshost::host {

void read_json(std::string_view text, LayerBuilder& builder);

// `first_line` is where the text begins, if it is only part of a file.
void read_yaml(std::string_view text, LayerBuilder& builder, size_t first_line = 1);

// One setting a row.
void read_csv(std::string_view text, LayerBuilder& builder);

}  // namespace dshost::host
