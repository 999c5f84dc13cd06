// The call into oneDNN. It is kept from LibTorch's headers, which bring those of another oneDNN.
#pragma once

#include <cstdint>
#include <string>

namespace cpu {

struct Matrix {
  const float* data;
  int64_t stride;  // between rows, or between columns if `transposed`
  bool transposed;
};

// result = alpha * left * right + beta * result, where result is row-major and contiguous.
void sgemm(int64_t rows, int64_t columns, int64_t depth, float alpha, Matrix left, Matrix right,
           float beta, float* result);

std::string onednn_version();

}  // namespace cpu
