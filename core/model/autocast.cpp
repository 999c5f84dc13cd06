#include "core/model/autocast.hpp"

#include <ATen/autocast_mode.h>

namespace dshost {

c10::ScalarType compute_type(Precision precision) {
  if (precision == Precision::kBf16) return c10::kBFloat16;
  return precision == Precision::kFp16 ? c10::kHalf : c10::kFloat;
}

Autocast::Autocast(c10::DeviceType device, c10::ScalarType type)
    : device_(device), was_enabled_(at::autocast::is_autocast_enabled(device)) {
  at::autocast::set_autocast_enabled(device, type != c10::kFloat);
  if (type == c10::kFloat) return;
  at::autocast::set_autocast_dtype(device, type);
  // A cached cast goes stale with an update, and one made without autograd (a teacher's forward
  // pass) silently cuts the gradient of later uses. Most weights are cast once a batch anyway.
  at::autocast::set_autocast_cache_enabled(false);
}

Autocast::~Autocast() { at::autocast::set_autocast_enabled(device_, was_enabled_); }

}  // namespace dshost
