#pragma once

#include "host/text.hpp"

namespace dshost::host::check {

// The first few, and how many more there are.
inline std::string some_of(Names items, std::string_view separator = ", ") {
  constexpr size_t kMost = 4;
  if (items.size() > kMost + 1) {
    items[kMost] = "and " + std::to_string(items.size() - kMost) + " more";
    items.resize(kMost + 1);
  }
  return join(items, separator);
}

}  // namespace dshost::host::check
