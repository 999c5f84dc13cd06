#include "gpu.hpp"

#include <dlfcn.h>

#include <memory>
#include <stdexcept>

namespace exported {

std::string compute_capability(int device_index) {
  constexpr int kMajor = 75;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
  constexpr int kMinor = 76;
  const std::unique_ptr<void, int (*)(void*)> driver(::dlopen("libcuda.so.1", RTLD_NOW), ::dlclose);
  const auto symbol = [&](const char* name) {
    return driver ? ::dlsym(driver.get(), name) : nullptr;
  };
  const auto get_device = reinterpret_cast<int (*)(int*, int)>(symbol("cuDeviceGet"));
  const auto get = reinterpret_cast<int (*)(int*, int, int)>(symbol("cuDeviceGetAttribute"));
  int device = 0;
  int major = 0;
  int minor = 0;
  if (get_device == nullptr || get == nullptr || get_device(&device, device_index) != 0 ||
      get(&major, kMajor, device) != 0 || get(&minor, kMinor, device) != 0) {
    throw std::runtime_error("the CUDA driver does not tell the GPU's compute capability");
  }
  return std::to_string(major) + "." + std::to_string(minor);
}

}  // namespace exported
