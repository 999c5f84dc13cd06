#include "plugins/data/tensors/npy.hpp"
#include "tests/fuzz/fuzz.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto input = std::as_bytes(std::span(data, size));
  dshost::safetensors::Tensor tensor;
  try {
    tensor = dshost::tensors::parse_npy(input).tensor;
  } catch (const dshost::safetensors::FormatError&) {
    return 0;
  }
  dshost::fuzz::check_tensor(tensor, input);
  return 0;
}
