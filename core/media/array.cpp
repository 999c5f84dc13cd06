#include "core/media/array.hpp"

namespace dshost::media {

int64_t Array::elements() const {
  int64_t count = 1;
  for (const int64_t length : shape) {
    if (length < 0 || __builtin_mul_overflow(count, length, &count)) {
      throw misshapen("no array has such a shape");
    }
  }
  return count;
}

std::invalid_argument Array::misshapen(const std::string& rule) const {
  std::string lengths;
  for (const int64_t length : shape) {
    lengths.append(lengths.empty() ? "" : ", ").append(std::to_string(length));
  }
  return std::invalid_argument("its shape is [" + lengths + "], but " + rule);
}

}  // namespace dshost::media
