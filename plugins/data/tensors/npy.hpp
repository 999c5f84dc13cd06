// NumPy's .npy format, versions 1 to 3.
#pragma once

#include <dshost/sdk/safetensors.hpp>
#include <span>

namespace dshost::tensors {

inline constexpr size_t kMaxNpyHeaderBytes = size_t{1} << 20;

struct NpyArray {
  safetensors::Tensor tensor;  // whose bytes are arranged as the flags say
  bool column_major = false;   // NumPy's "Fortran order"
  bool big_endian = false;
};

// The tensor points into `bytes`. Throws safetensors::FormatError, with the fix if there is one.
NpyArray parse_npy(std::span<const std::byte> bytes);

}  // namespace dshost::tensors
