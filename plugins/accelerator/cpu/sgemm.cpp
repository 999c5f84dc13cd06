#include "sgemm.hpp"

#include <dnnl.h>

#include <stdexcept>

namespace cpu {

void sgemm(int64_t rows, int64_t columns, int64_t depth, float alpha, Matrix left, Matrix right,
           float beta, float* result) {
  const dnnl_status_t status =
      dnnl_sgemm(left.transposed ? 'T' : 'N', right.transposed ? 'T' : 'N', rows, columns, depth,
                 alpha, left.data, left.stride, right.data, right.stride, beta, result, columns);
  if (status != dnnl_success) {
    throw std::runtime_error("oneDNN's matrix product failed with status " +
                             std::to_string(status) + "; try --cpu.matmul libtorch");
  }
}

std::string onednn_version() {
  const dnnl_version_t& version = *dnnl_version();
  return std::to_string(version.major) + "." + std::to_string(version.minor) + "." +
         std::to_string(version.patch);
}

}  // namespace cpu
