#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <optional>
#include <string>

#include "../kernels/kernels.hpp"

namespace gpu {

using at::Tensor;
using Optional = std::optional<Tensor>;

struct Libraries {
  explicit Libraries(c10::DeviceType device);

  // An operator that launches kernels. Nothing else may, so that whatever records the dispatcher's
  // calls sees all the work. It has no derivative, and does not advance version counters.
  template <class Function>
  void define_launcher(const std::string& schema, Function* function) {
    const std::string name = schema.substr(0, schema.find('('));
    own.def(schema.c_str());
    own.impl(name.c_str(), torch::dispatch(device, function));
    own.impl(name.c_str(),
             torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
  }

  c10::DeviceType device;
  torch::Library own;
  torch::Library backend;
  torch::Library autograd;
  torch::Library autocast;
};

void add_cross_entropy(Libraries& libraries);
void add_elementwise(Libraries& libraries);
void add_embedding(Libraries& libraries);
void add_linear(Libraries& libraries);
void add_norms(Libraries& libraries);
void add_optimizer(Libraries& libraries);

// Calls a launcher through the dispatcher. `function` only gives its signature.
template <class Function, class... Arguments>
auto dispatch(const char* name, Function& /*function*/, const Arguments&... arguments) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Function>().call(
      arguments...);
}

// An ordinary fp32, bf16 or fp16 tensor that is not empty.
bool is_plain(const Tensor& tensor, c10::DeviceType device);
bool is_plain_beside(const Tensor& tensor, const Tensor& other);

// Contiguous and 16-byte aligned, as the kernels need it.
bool is_packed(const Tensor& tensor);
// Copies the tensor if it is not. An undefined one stays so.
Tensor packed(const Tensor& tensor);

Type type_of(at::ScalarType type);
std::optional<Activation> gelu_named(std::string_view form);
std::optional<at::ScalarType> autocast_type(c10::DeviceType device);

// Uninitialised, and on the device of `other`.
Tensor empty_beside(const Tensor& other, at::IntArrayRef shape, at::ScalarType type = at::kFloat);
inline Tensor empty_as(const Tensor& other) {
  return empty_beside(other, other.sizes(), other.scalar_type());
}

inline Tensor or_undefined(const Optional& tensor) { return tensor.value_or(Tensor()); }
inline Optional if_defined(const Tensor& tensor) {
  return tensor.defined() ? Optional(tensor) : std::nullopt;
}

// Null for an undefined tensor.
template <class T = void>
T* address(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

struct NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset};
};

}  // namespace gpu
