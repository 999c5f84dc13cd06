// LibTorch tensors across the ABI. Including this ties a plugin to one LibTorch release.
#pragma once

#include <ATen/core/Tensor.h>
#include <dshost/manifest.h>
#include <torch/version.h>

#include <dshost/sdk/state.hpp>
#include <span>
#include <utility>
#include <vector>

#undef DSH_LIBTORCH_STAMP
#define DSH_LIBTORCH_STAMP TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR, TORCH_VERSION_PATCH

namespace dshost {

// A handle is LibTorch's own counted object, so crossing the ABI allocates nothing.
using TensorPointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// A handle that is valid while `tensor` lives; NULL for an undefined tensor.
inline dsh_tensor* lend(const at::Tensor& tensor) {
  return tensor.defined() ? reinterpret_cast<dsh_tensor*>(tensor.unsafeGetTensorImpl()) : nullptr;
}

// A handle that its receiver must release.
inline dsh_tensor* hand_over(at::Tensor tensor) {
  if (!tensor.defined()) return nullptr;
  return reinterpret_cast<dsh_tensor*>(tensor.unsafeReleaseTensorImpl());
}

// A new reference to a lent tensor.
inline at::Tensor borrow(dsh_tensor* handle) {
  if (handle == nullptr) return {};
  return at::Tensor(TensorPointer::reclaim_copy(reinterpret_cast<c10::TensorImpl*>(handle)));
}

// Takes over the reference of a tensor that was handed over.
inline at::Tensor adopt(dsh_tensor* handle) {
  if (handle == nullptr) return {};
  return at::Tensor(TensorPointer::reclaim(reinterpret_cast<c10::TensorImpl*>(handle)));
}

inline std::vector<at::Tensor> borrow_all(std::span<dsh_tensor* const> handles) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(handles.size());
  for (dsh_tensor* handle : handles) tensors.push_back(borrow(handle));
  return tensors;
}

// Saves a copy of the tensor in the checkpoint.
inline void put_tensor(const State& state, const char* key, const at::Tensor& tensor) {
  state.host().check(state.table().put_tensor(&state.table(), state.scope(), key, lend(tensor)));
}

// On the CPU, or undefined if the checkpoint lacks the key.
inline at::Tensor get_tensor(const State& state, const char* key) {
  dsh_tensor* handle = nullptr;
  state.host().check(state.table().get_tensor(&state.table(), state.scope(), key, &handle));
  return borrow(handle);
}

}  // namespace dshost
