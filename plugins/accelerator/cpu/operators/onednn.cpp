#include "onednn.hpp"

#include <dlfcn.h>
#include <dnnl.h>

#include <algorithm>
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

struct Layout {
  Layout(Input matrix, int64_t columns)
      : by_rows(matrix.column_stride == 1 && matrix.row_stride >= columns),
        letter(by_rows ? 'N' : 'T'),
        stride(by_rows ? matrix.row_stride : matrix.column_stride) {}

  bool by_rows;
  char letter;
  int64_t stride;
};

void copy_addend(const Product& p) {
  for (int64_t row = 0; row < p.rows; ++row) {
    const float* source = p.addend.data + row * p.addend.row_stride;
    float* target = p.result.data + row * p.result.row_stride;
    if (p.addend.column_stride == 1) {
      std::copy_n(source, p.columns, target);
    } else {
      for (int64_t i = 0; i < p.columns; ++i) target[i] = source[i * p.addend.column_stride];
    }
  }
}

}  // namespace

void multiply_by_onednn(const Product& p) {
  static auto* const sgemm = from_onednn<decltype(dnnl_sgemm)>("dnnl_sgemm");
  const bool adds = p.addend.data != nullptr;
  if (adds && p.addend.data != p.result.data) copy_addend(p);
  const Layout left(p.left, p.depth);
  const Layout right(p.right, p.columns);
  const dnnl_status_t status = sgemm(left.letter, right.letter, p.rows, p.columns, p.depth, p.scale,
                                     p.left.data, left.stride, p.right.data, right.stride,
                                     adds ? 1 : 0, p.result.data, p.result.row_stride);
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
