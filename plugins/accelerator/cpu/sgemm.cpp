#include "sgemm.hpp"

#include <dlfcn.h>
#include <dnnl.h>

#include <stdexcept>

namespace cpu {
namespace {

// LibTorch holds a oneDNN of its own and leaks a few of its symbols, among them the one that sets
// up the product's kernels. Linked side by side, whichever came second would run the other's set-up
// and be left without kernels. Opened apart, neither sees the other.
template <class Function>
Function* from_onednn(const char* name) {
  const std::string file = "libdnnl.so." + std::to_string(DNNL_VERSION_MAJOR);
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) {
    throw std::runtime_error(std::string(dlerror()) +
                             "; install oneDNN, or pass --cpu.matmul libtorch");
  }
  return reinterpret_cast<Function*>(function);
}

}  // namespace

void sgemm(int64_t rows, int64_t columns, int64_t depth, float alpha, Matrix left, Matrix right,
           float beta, float* result) {
  static auto* const product = from_onednn<decltype(dnnl_sgemm)>("dnnl_sgemm");
  const dnnl_status_t status =
      product(left.transposed ? 'T' : 'N', right.transposed ? 'T' : 'N', rows, columns, depth,
              alpha, left.data, left.stride, right.data, right.stride, beta, result, columns);
  if (status != dnnl_success) {
    throw std::runtime_error("oneDNN's matrix product failed with status " +
                             std::to_string(status) + "; try --cpu.matmul libtorch");
  }
}

std::string onednn_version() {
  const dnnl_version_t& version = *from_onednn<decltype(dnnl_version)>("dnnl_version")();
  return std::to_string(version.major) + "." + std::to_string(version.minor) + "." +
         std::to_string(version.patch);
}

}  // namespace cpu
