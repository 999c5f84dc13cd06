#include "choice.hpp"

#include "operators/onednn.hpp"

namespace cpu {
namespace {

const Kernels* kernels_named(const std::string& name) {
  if (name == "libtorch") return nullptr;
  for (const Kernels* kernels : runnable_kernels()) {
    if (name == "auto" || name == kernels->name) return kernels;
  }
  if (name == "auto") return nullptr;
  throw dshost::UsageError("this processor lacks " + name + "; leave --cpu.kernels at auto");
}

// LibTorch's MKL is at its best only on Intel's processors, and uses AVX-512 on no others.
Matmul fastest_matmul(const Kernels* kernels) {
  if (kernels == nullptr || !__builtin_cpu_is("amd")) return Matmul::kLibTorch;
  return kernels->name == std::string_view("avx512") ? Matmul::kOnednn : Matmul::kOwn;
}

}  // namespace

Choice choose_kernels(dshost::Host host) {
  const Kernels* kernels = kernels_named(host.option<std::string>("kernels"));
  const auto matmul = host.option<std::string>("matmul");
  if (matmul == "auto") return {kernels, fastest_matmul(kernels)};
  if (matmul == "libtorch") return {kernels, Matmul::kLibTorch};
  if (matmul == "onednn") return {kernels, Matmul::kOnednn};
  if (kernels == nullptr) {
    throw dshost::UsageError(
        "--cpu.matmul dshost needs a processor with AVX2, and --cpu.kernels other than libtorch");
  }
  return {kernels, Matmul::kOwn};
}

std::string describe_kernels(Choice choice) {
  std::string text = __builtin_cpu_is("amd") ? " on AMD" : "";
  // The number goes up whenever a kernel comes to round differently.
  if (choice.kernels != nullptr)
    text += std::string(", dshost's ") + choice.kernels->name + " kernels 1";
  if (choice.matmul == Matmul::kOnednn) return text + ", products by oneDNN " + onednn_version();
  return text + ", products by " + (choice.matmul == Matmul::kOwn ? "dshost" : "LibTorch");
}

}  // namespace cpu
