// What the fuzz targets share. A reader may refuse its input by its own exception; any other
// exception, and any finding of the sanitizers, is a bug.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <dshost/sdk/safetensors.hpp>
#include <span>
#include <string>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace dshost::fuzz {

inline void require(bool condition) {
  if (!condition) std::abort();
}

// An accepted tensor lies within the input, and has the size that its type and shape promise.
inline void check_tensor(const safetensors::Tensor& tensor, std::span<const std::byte> input) {
  require(std::ssize(tensor.data) ==
          safetensors::count_elements(tensor.shape) * safetensors::dtype_size(tensor.dtype));
  require(tensor.data.data() >= input.data() &&
          tensor.data.data() + tensor.data.size() <= input.data() + input.size());
}

// The path of a file in memory that holds `input`, for readers that open files.
inline std::string as_file(std::span<const std::byte> input) {
  static const int descriptor = ::memfd_create("input", 0);
  require(::ftruncate(descriptor, 0) == 0 &&
          ::pwrite(descriptor, input.data(), input.size(), 0) == std::ssize(input));
  return "/proc/self/fd/" + std::to_string(descriptor);
}

}  // namespace dshost::fuzz
