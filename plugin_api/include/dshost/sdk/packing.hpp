// Many tensors in one block of memory, so that one collective moves them all.
#pragma once

#include <dshost/sdk/tensor.hpp>
#include <vector>

namespace dshost {

// Every part of a block starts on a cache line.
inline int64_t aligned_bytes(const at::Tensor& tensor) {
  constexpr int64_t kLine = 64;
  return (static_cast<int64_t>(tensor.nbytes()) + kLine - 1) / kLine * kLine;
}

// Moves the tensors' data into one block of bytes, and returns it; undefined if there is no data.
inline at::Tensor pack(const std::vector<at::Tensor>& tensors, at::Device device) {
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += aligned_bytes(tensor);
  if (bytes == 0) return {};

  at::Tensor block =
      tensors.front().detach().new_zeros({bytes}, at::device(device).dtype(at::kByte));
  int64_t offset = 0;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor place = block.narrow(0, offset, static_cast<int64_t>(tensor.nbytes()));
    tensor.set_data(place.view(tensor.scalar_type()).view_as(tensor).copy_(tensor.detach()));
    offset += aligned_bytes(tensor);
  }
  return block;
}

}  // namespace dshost
