// A product whose left operand is mostly zero, as what a ReLU passes on is, forward and backward.
// Each row adds its other terms in the dense kernel's order, so the two give the same numbers.
#include <array>

#include "functions.hpp"

namespace cpu::DSHOST_ISA {
namespace {

// A row's sums stay in registers, and a slice of the right operand in the level-1 cache.
constexpr int64_t kWidest = kLanes == 8 ? 12 : 8;
constexpr int64_t kStride = kWidest * kLanes;
constexpr int64_t kSliceDepth = 64;
constexpr int64_t kBandRows = 256;
static_assert((kSliceDepth + kBandRows) * kStride + kBandRows * kDeepestCopy <= kProductScratch);

// A bit for each term of a slice.
using Terms = uint64_t;

Terms nonzero_terms(const float* row, int64_t depth) {
  Terms terms = 0;
  for_each_vector(depth, [&](int64_t first, int64_t count) {
    terms |= Terms{nonzero_lanes(load(row + first, count))} << first;
  });
  return terms;
}

struct Slice {
  Product product;
  const Terms* terms;
  float* packed;
  float* sums;  // carried from one slice to the next
  bool is_first;
  bool is_last;
};

// Returns whether all of it is finite.
template <int64_t kVectors>
bool pack_slice(Input right, int64_t depth, float* packed) {
  if (right.column_stride != 1) {
    pack(right, depth, kVectors * kLanes, packed, kStride);
    right = {packed, kStride, 1};
  }
  std::array<Vector, kVectors> zeros{};
  for (int64_t k = 0; k < depth; ++k, right.data += right.row_stride, packed += kStride) {
    repeat<kVectors>([&](int64_t j) {
      if (j * kLanes % 16 == 0) __builtin_prefetch(right.data + 4 * right.row_stride + j * kLanes);
      const Vector vector = load(right.data + j * kLanes);
      store(packed + j * kLanes, vector);
      zeros[j] = multiply_add(vector, Vector{}, zeros[j]);
    });
  }
  Vector zero{};
  repeat<kVectors>([&](int64_t j) { zero += zeros[j]; });
  return nonzero_lanes(zero) == 0;
}

template <int64_t kVectors>
[[gnu::noinline, gnu::flatten]] void multiply_slice(const Slice slice) {
  const Product& p = slice.product;
  // Zero times infinity is NaN, which tells the trainer of an overflow and must not be skipped.
  const bool is_finite = pack_slice<kVectors>(p.right, p.depth, slice.packed);
  const Terms kept = is_finite ? 0 : ~Terms{} >> (kSliceDepth - p.depth);
  for (int64_t row = 0; row < p.rows; ++row) {
    const float* const left = from(p.left, row, 0).data;
    float* const result = from(p.result, row, 0).data;
    float* const carried = slice.sums + row * kStride;
    std::array<Vector, kVectors> sums;
    repeat<kVectors>(
        [&](int64_t j) { sums[j] = slice.is_first ? Vector{} : load(carried + j * kLanes); });
    if (slice.is_last) {
      for (int64_t j = 0; j < kVectors * kLanes; j += 16) {
        __builtin_prefetch(result + 2 * p.result.row_stride + j, 1);
      }
    }

    for (Terms terms = slice.terms[row] | kept; terms != 0; terms &= terms - 1) {
      const int64_t k = __builtin_ctzll(terms);
      const Vector factor = splat(left[k]);
      const float* right = slice.packed + k * kStride;
      asm("" : "+r"(right));  // or each load gets an index register, and takes two slots
      repeat<kVectors>(
          [&](int64_t j) { sums[j] = multiply_add(factor, load(right + j * kLanes), sums[j]); });
    }

    if (!slice.is_last) {
      repeat<kVectors>([&](int64_t j) { store(carried + j * kLanes, sums[j]); });
      continue;
    }
    const float* const addend = from(p.addend, row, 0).data;
    repeat<kVectors>([&](int64_t j) {
      const Vector start = addend != nullptr ? load(addend + j * kLanes) : Vector{};
      store(result + j * kLanes, multiply_add(sums[j], splat(p.scale), start));
    });
  }
}

template <int64_t kVectors = kWidest>
void multiply_slice_of(int64_t vectors, const Slice& slice) {
  if (vectors == kVectors) {
    multiply_slice<kVectors>(slice);
  } else if constexpr (kVectors > 1) {
    multiply_slice_of<kVectors - 1>(vectors, slice);
  }
}

void multiply_band(Product band, float* scratch) {
  float* const packed = scratch;
  float* const sums = packed + kSliceDepth * kStride;
  if (band.left.column_stride != 1) {
    float* const copy = sums + kBandRows * kStride;
    const int64_t stride = round_up(band.depth, kLanes);
    pack(band.left, band.rows, band.depth, copy, stride);
    band.left = {copy, stride, 1};
  }

  std::array<Terms, kDeepestBlock / kSliceDepth * kBandRows> terms;
  for (int64_t row = 0; row < band.rows; ++row) {
    for (int64_t done = 0; done < band.depth; done += kSliceDepth) {
      terms[done / kSliceDepth * kBandRows + row] =
          nonzero_terms(from(band.left, row, done).data, least(kSliceDepth, band.depth - done));
    }
  }

  const int64_t width = kLanes * even_size(band.columns / kLanes, kWidest);
  for (int64_t column = 0; column < band.columns; column += width) {
    for (int64_t done = 0; done < band.depth; done += kSliceDepth) {
      Product part = part_of(band, 0, column, done);
      part.columns = least(width, part.columns);
      part.depth = least(kSliceDepth, part.depth);
      multiply_slice_of(part.columns / kLanes,
                        {part, &terms[done / kSliceDepth * kBandRows], packed, sums, done == 0,
                         done + part.depth == band.depth});
    }
  }
}

}  // namespace

bool is_worth_skipping_zeros(const Product& p) {
  // With few rows or columns, packing and finding the zeros cost more than they save.
  if (p.rows < 32 || p.columns < kStride || p.depth < 32 || p.result.column_stride != 1 ||
      (p.addend.data != nullptr && p.addend.column_stride != 1)) {
    return false;
  }
  // Eight stretches along a diagonal stand for the whole.
  constexpr int64_t kStretches = 8;
  constexpr int64_t kStretch = 32;
  const bool by_rows = p.left.column_stride == 1;
  const Input lines = by_rows ? p.left : transposed(p.left);
  const int64_t count = by_rows ? p.rows : p.depth;
  const int64_t length = by_rows ? p.depth : p.rows;
  int64_t nonzero = 0;
  for (int64_t i = 0; i < kStretches; ++i) {
    const Input stretch = from(lines, i * count / kStretches, i * (length - kStretch) / kStretches);
    for (int64_t j = 0; j < kStretch; ++j) nonzero += *from(stretch, 0, j).data != 0 ? 1 : 0;
  }
  return 10 * nonzero <= 6 * kStretches * kStretch;
}

void multiply_skipping_zeros(const Product& block, float* scratch) {
  for (int64_t row = 0; row < block.rows; row += kBandRows) {
    Product band = part_of(block, row, 0, 0);
    band.rows = least(kBandRows, band.rows);
    multiply_band(band, scratch);
  }
}

}  // namespace cpu::DSHOST_ISA
