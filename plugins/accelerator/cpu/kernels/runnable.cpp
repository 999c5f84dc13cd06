#include <array>

#include "kernels.hpp"

namespace cpu {
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

std::span<const Kernels* const> runnable_kernels() {
  static constexpr std::array kAll{&avx512::kKernels, &avx2::kKernels};
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq");
  return std::span(kAll).last(has_avx512 ? 2 : 1);
}

}  // namespace cpu
