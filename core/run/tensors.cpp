#include "core/run/tensors.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <utility>

namespace dshost {
namespace {

constexpr auto kTypes = std::to_array<std::pair<at::ScalarType, const char*>>({
    {at::kFloat, "F32"},
    {at::kLong, "I64"},
    {at::kByte, "U8"},
    {at::kBool, "BOOL"},
    {at::kChar, "I8"},
    {at::kShort, "I16"},
    {at::kInt, "I32"},
    {at::kHalf, "F16"},
    {at::kBFloat16, "BF16"},
    {at::kDouble, "F64"},
    {at::kUInt16, "U16"},
    {at::kUInt32, "U32"},
    {at::kUInt64, "U64"},
});

}  // namespace

const char* dtype_name(at::ScalarType type) {
  for (const auto& [known, name] : kTypes) {
    if (known == type) return name;
  }
  throw std::runtime_error(std::string("tensors of type ") + toString(type) + " cannot be saved");
}

at::ScalarType dtype_named(std::string_view name) {
  for (const auto& [type, known] : kTypes) {
    if (known == name) return type;
  }
  throw std::runtime_error("tensors of type '" + std::string(name) + "' are not supported");
}

at::Tensor tensor_of(std::span<const std::byte> bytes) {
  at::Tensor tensor = at::empty({std::ssize(bytes)}, at::kByte);
  std::ranges::copy(bytes, bytes_of(tensor).begin());
  return tensor;
}

at::Tensor tensor_of(std::string_view text) { return tensor_of(std::as_bytes(std::span(text))); }

at::Tensor scalar_of(int64_t value) { return at::empty({}, at::kLong).fill_(value); }

std::span<std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

std::string_view text_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

at::Tensor snapshot_of(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor.detach());
}

store::Bytes shared_bytes_of(const at::Tensor& tensor) {
  const auto held = std::make_shared<at::Tensor>(tensor.cpu().contiguous());
  return {.view = bytes_of(*held), .owner = held};
}

store::Piece piece_of(std::string name, const at::Tensor& values, at::IntArrayRef shape,
                      int64_t offset) {
  return {.name = std::move(name),
          .dtype = dtype_name(values.scalar_type()),
          .shape = shape.vec(),
          .offset = offset,
          .elements = values.numel(),
          .fetch = [values] { return shared_bytes_of(values); }};
}

store::Piece piece_of(std::string name, const at::Tensor& whole) {
  return piece_of(std::move(name), whole, whole.sizes(), 0);
}

at::Tensor read_tensor(const store::TensorSet& source, const std::string& name) {
  const auto found = source.tensors().find(name);
  if (found == source.tensors().end()) return {};
  at::Tensor tensor = at::empty(found->second.shape, dtype_named(found->second.dtype));
  source.read(name, 0, bytes_of(tensor));
  return tensor;
}

void read_into(const store::TensorSet& source, const std::string& name, int64_t offset,
               const at::Tensor& target) {
  const at::ScalarType stored = dtype_named(source.tensors().at(name).dtype);
  const bool direct = target.is_cpu() && target.scalar_type() == stored;
  const at::Tensor landing = direct ? target : at::empty(target.sizes(), stored);
  source.read(name, offset, bytes_of(landing));
  if (!direct) target.copy_(landing);
}

}  // namespace dshost
