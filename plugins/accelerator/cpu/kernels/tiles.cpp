// The innermost loops of a matrix product.
#include <array>

#include "functions.hpp"

namespace cpu::DSHOST_ISA {
namespace {

// For the last columns, and for a result or addend whose columns are not consecutive.
[[gnu::noinline]] void finish_one_by_one(const Product& product, int64_t row, int64_t column,
                                         int64_t rows, const float* sums, int64_t stride) {
  const Output result = from(product.result, row, column);
  const Input addend = from(product.addend, row, column);
  const int64_t columns = least(stride, product.columns - column);
  const float scale = product.scale;
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const float start = addend.data != nullptr
                              ? addend.data[i * addend.row_stride + j * addend.column_stride]
                              : 0;
      result.data[i * result.row_stride + j * result.column_stride] =
          __builtin_fmaf(sums[i * stride + j], scale, start);
    }
  }
}

template <int64_t kRows, int64_t kVectors>
class Tile {
 public:
  Tile(Input left, const float* right, int64_t right_stride, int64_t depth) {
    for_each([](int64_t, int64_t, Vector& sum) { sum = Vector{}; });
#pragma GCC unroll 4
    for (; depth > 0; --depth, left.data += left.column_stride, right += right_stride) {
      for_each([&](int64_t i, int64_t j, Vector& sum) {
        sum = multiply_add(splat(left.data[i * left.row_stride]), load(right + j), sum);
      });
    }
  }

  // visit(row, first column, sum)
  template <class Visit>
  void for_each(const Visit& visit) {
    repeat<kRows * kVectors>(
        [&](int64_t n) { visit(n / kVectors, n % kVectors * kLanes, sums_[n]); });
  }

 private:
  std::array<Vector, kRows * kVectors> sums_;
};

// The tiles of some rows from `column` on, and then narrower ones.
template <int64_t kRows, int64_t kVectors = kTileVectors>
[[gnu::noinline, gnu::flatten]] void multiply_rows(const Product& product, int64_t row,
                                                   int64_t column = 0) {
  constexpr int64_t kColumns = kVectors * kLanes;
  const Input left = from(product.left, row, 0);
  const Input right = product.right;
  const Input addend = from(product.addend, row, 0);
  const Output result = from(product.result, row, 0);
  const bool consecutive =
      result.column_stride == 1 && (addend.data == nullptr || addend.column_stride <= 1);
  const int64_t columns = product.columns;
  const Vector scale = splat(product.scale);

  for (; columns - column > kColumns - kLanes; column += kColumns) {
    float* const corner = result.data + column * result.column_stride;
    repeat<kRows>([&](int64_t i) { __builtin_prefetch(corner + i * result.row_stride, 1); });
    Tile<kRows, kVectors> tile(left, right.data + column / kTileColumns * right.column_stride,
                               right.row_stride, product.depth);
    if (!consecutive || column + kColumns > columns) {
      std::array<float, kRows * kColumns> sums;
      tile.for_each([&](int64_t i, int64_t j, Vector sum) { store(&sums[i * kColumns + j], sum); });
      finish_one_by_one(product, row, column, kRows, sums.data(), kColumns);
    } else if (addend.data == nullptr) {
      tile.for_each([&](int64_t i, int64_t j, Vector sum) {
        store(corner + i * result.row_stride + j, sum * scale);
      });
    } else if (addend.column_stride == 0) {
      tile.for_each([&](int64_t i, int64_t j, Vector sum) {
        store(corner + i * result.row_stride + j,
              multiply_add(sum, scale, splat(addend.data[i * addend.row_stride])));
      });
    } else {
      tile.for_each([&](int64_t i, int64_t j, Vector sum) {
        store(corner + i * result.row_stride + j,
              multiply_add(sum, scale, load(addend.data + i * addend.row_stride + column + j)));
      });
    }
  }
  if constexpr (kVectors > 1) {
    if (column < columns) multiply_rows<kRows, kVectors - 1>(product, row, column);
  }
}

template <int64_t kRows = kTileRows>
void multiply_rows_of(int64_t count, const Product& product, int64_t row) {
  if (count == kRows) {
    multiply_rows<kRows>(product, row);
  } else if constexpr (kRows > 1) {
    multiply_rows_of<kRows - 1>(count, product, row);
  }
}

}  // namespace

void multiply_tiles(const Product& product) {
  for (int64_t row = 0; row < product.rows;) {
    // Fewer than four rows cannot hide the latency of their additions, so the last two tiles share.
    const int64_t left_over = product.rows - row;
    const bool shares = left_over > kTileRows && left_over < 2 * kTileRows;
    const int64_t count = shares ? (left_over + 1) / 2 : least(left_over, kTileRows);
    multiply_rows_of(count, product, row);
    row += count;
  }
}

}  // namespace cpu::DSHOST_ISA
