// Mixed precision on this thread, for as long as the object lives.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include "core/run/config.hpp"

namespace dshost {

c10::ScalarType compute_type(Precision precision);

class Autocast {
 public:
  // kFloat turns it off.
  Autocast(c10::DeviceType device, c10::ScalarType type);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  c10::DeviceType device_;
  bool was_enabled_;
};

}  // namespace dshost
