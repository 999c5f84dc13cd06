// Numbers to be logged, in CPU memory.
#pragma once

#include <dshost/media.h>

#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace dshost::media {

struct Array {
  int32_t type = DSH_ARRAY_F32;
  const void* data = nullptr;  // row-major; null while only the shape is being checked
  std::vector<int64_t> shape;

  // Throws if a length is negative, or their product is beyond any memory.
  [[nodiscard]] int64_t elements() const;

  // Calls `use` with a span of the values in their own type.
  template <class Use>
  auto visit(const Use& use) const {
    const auto count = static_cast<size_t>(elements());
    if (type == DSH_ARRAY_U8) return use(std::span(static_cast<const uint8_t*>(data), count));
    if (type == DSH_ARRAY_F64) return use(std::span(static_cast<const double*>(data), count));
    return use(std::span(static_cast<const float*>(data), count));
  }

  // "its shape is [2, 3], but " and the rule.
  [[nodiscard]] std::invalid_argument misshapen(const std::string& rule) const;
};

}  // namespace dshost::media
