#include <array>

#include "functions.hpp"

namespace cpu::DSHOST_ISA {
namespace {

using Eight = float __attribute__((vector_size(32)));

// Eight lines of four become four lines of eight. The loads do the part that crosses a vector's
// halves, which is the slow kind of shuffle.
void transpose(const float* source, int64_t source_stride, float* target, int64_t target_stride) {
  std::array<Eight, 4> lines;
  for (int64_t i = 0; i < 4; ++i) {
    lines[i] = _mm256_loadu2_m128(source + (i + 4) * source_stride, source + i * source_stride);
  }
  for (int round = 0; round < 2; ++round) {
    const std::array<Eight, 4> before = lines;
    for (size_t i = 0; i < 2; ++i) {
      lines[2 * i] = __builtin_shufflevector(before[i], before[i + 2], 0, 8, 1, 9, 4, 12, 5, 13);
      lines[2 * i + 1] =
          __builtin_shufflevector(before[i], before[i + 2], 2, 10, 3, 11, 6, 14, 7, 15);
    }
  }
  // With memcpy or a loop, GCC sends each line through the stack, and in halves.
  repeat<4>([&](int64_t i) { _mm256_storeu_ps(target + i * target_stride, lines[i]); });
}

}  // namespace

[[gnu::flatten]] void copy(Input source, int64_t rows, int64_t columns, float* target,
                           int64_t stride) {
  const int64_t whole_rows = source.row_stride == 1 ? rows / 4 * 4 : 0;
  const int64_t whole_columns = columns / 8 * 8;
  for (int64_t j = 0; j < whole_columns; j += 8) {
    const float* lines = source.data + j * source.column_stride;
    for (int64_t i = 0; i < whole_rows; i += 4) {
      // The lines are far apart and short, so the processor does not see them coming.
      if (i % 16 == 0) {
        for (int64_t k = 8; k < 16; ++k) __builtin_prefetch(lines + k * source.column_stride + i);
      }
      transpose(lines + i, source.column_stride, target + i * stride + j, stride);
    }
  }
  for (int64_t i = whole_columns == columns ? whole_rows : 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      target[i * stride + j] = *from(source, i, j).data;
    }
  }
}

void pack(Input source, int64_t rows, int64_t columns, float* target, int64_t stride) {
  if (source.column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i) {
      for_each_vector(columns, [&](int64_t j, int64_t count) {
        store(target + i * stride + j, load(source.data + i * source.row_stride + j, count));
      });
    }
    return;
  }
  if (const int64_t last = columns / kLanes * kLanes; last < columns) {
    for (int64_t i = 0; i < rows; ++i) store(target + i * stride + last, Vector{});
  }
  copy(source, rows, columns, target, stride);
}

}  // namespace cpu::DSHOST_ISA
