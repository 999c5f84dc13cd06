// Tensors as bytes, and as the checkpoint store sees them.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>
#include <string_view>

#include "core/store/tensor_set.hpp"
#include "core/store/tensor_writer.hpp"

namespace dshost {

// Types by their safetensors names. Both throw for one that the other side lacks.
const char* dtype_name(at::ScalarType type);
at::ScalarType dtype_named(std::string_view name);

// Copies, as uint8.
at::Tensor tensor_of(std::span<const std::byte> bytes);
at::Tensor tensor_of(std::string_view text);

at::Tensor scalar_of(int64_t value);

// Views of a contiguous CPU tensor.
std::span<std::byte> bytes_of(const at::Tensor& tensor);
std::string_view text_of(const at::Tensor& tensor);

// A contiguous CPU copy, which training cannot change under a writer.
at::Tensor snapshot_of(const at::Tensor& tensor);

store::Bytes shared_bytes_of(const at::Tensor& tensor);

// `values` are the elements from `offset` on of a tensor of `shape`. They are not copied.
store::Piece piece_of(std::string name, const at::Tensor& values, at::IntArrayRef shape,
                      int64_t offset);
store::Piece piece_of(std::string name, const at::Tensor& whole);

// Undefined if the source lacks it.
at::Tensor read_tensor(const store::TensorSet& source, const std::string& name);

// Fills `target` from the element at `offset` on, converting type and device as needed.
void read_into(const store::TensorSet& source, const std::string& name, int64_t offset,
               const at::Tensor& target);

}  // namespace dshost
