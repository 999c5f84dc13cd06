#include <c10/core/impl/alloc_cpu.h>

#include "common.hpp"

namespace cpu {
namespace {

struct SilentWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

struct Libraries {
  torch::Library kernels{torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__};
  torch::Library autograd{torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCPU, __FILE__,
                          __LINE__};
};

}  // namespace

float* scratch(int64_t floats) {
  thread_local std::unique_ptr<void, decltype(&c10::free_cpu)> memory(nullptr, c10::free_cpu);
  thread_local int64_t held = 0;
  if (floats > held) {
    memory.reset(c10::alloc_cpu(floats * sizeof(float)));
    held = floats;
  }
  return static_cast<float*>(memory.get());
}

std::shared_ptr<void> replace_operators(Choice choice) {
  // LibTorch warns when a kernel is replaced, which is the very purpose here.
  SilentWarnings silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  const auto libraries = std::make_shared<Libraries>();
  if (choice.matmul != Matmul::kLibTorch) {
    replace_products(libraries->kernels, choice);
    replace_linear(libraries->autograd, choice);
  }
  if (choice.kernels != nullptr) {
    replace_dot(libraries->kernels, *choice.kernels);
    replace_attention(libraries->kernels, *choice.kernels);
    replace_elementwise(libraries->kernels, *choice.kernels);
    replace_layers(libraries->kernels, *choice.kernels);
  }
  return libraries;
}

}  // namespace cpu
