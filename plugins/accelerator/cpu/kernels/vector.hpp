// Vectors of the instruction set that this file is being compiled for.
//
// Everything in this folder lives in that set's namespace. The linker keeps one copy of any other
// inline function, and might keep one that this processor cannot run: a test looks for those.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <numbers>

#include "kernels.hpp"

namespace cpu::DSHOST_ISA {

inline constexpr int64_t kLanes = DSHOST_LANES;
using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
using Unaligned [[gnu::aligned(4)]] = Vector;
using Integers = int32_t __attribute__((vector_size(kLanes * sizeof(float))));

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t size) { return parts_of(count, size) * size; }

// The size of equal parts that are as large as they may be.
constexpr int64_t even_size(int64_t count, int64_t most) {
  return parts_of(count, parts_of(count, most));
}

// Calls visit(0), visit(1), ... An array stays in registers only if its indices are constants from
// the start, which unrolling a loop makes them too late.
template <int64_t kCount, class Visit>
void repeat(const Visit& visit) {
  if constexpr (kCount > 0) {
    repeat<kCount - 1>(visit);
    visit(kCount - 1);
  }
}

// Subtracting zero changes no number, so the compiler drops it.
inline Vector splat(float value) { return value - Vector{}; }

// a * b + c with one rounding, for where the compiler must not be left to choose.
inline Vector multiply_add(Vector a, Vector b, Vector c) {
#if DSHOST_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#else
  for (int64_t lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#endif
}

// Lanes from `count` on are zero.
inline Vector load(const float* source, int64_t count = kLanes) {
  if (count == kLanes) return *reinterpret_cast<const Unaligned*>(source);
  Vector vector{};
  std::memcpy(&vector, source, count * sizeof(float));
  return vector;
}

inline void store(float* target, Vector vector, int64_t count = kLanes) {
  if (count == kLanes) {
    *reinterpret_cast<Unaligned*>(target) = vector;
  } else {
    const Vector copy = vector;
    std::memcpy(target, &copy, count * sizeof(float));
  }
}

// Calls visit(first, count) for each vector of an array. The last, short one goes through the same
// arithmetic, so an element's result does not depend on where an array is cut.
template <class Visit>
[[gnu::flatten]] inline void for_each_vector(int64_t size, const Visit& visit) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) visit(first, kLanes);
  if (first < size) visit(first, size - first);
}

inline Integers lane_numbers() {
  Integers numbers{};
  for (int32_t lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// A bit for each lane. A NaN counts.
inline uint32_t nonzero_lanes(Vector vector) {
  uint32_t lanes = 0;
  for (int64_t first = 0; first < kLanes; first += 8) {
    __m256 eight;
    std::memcpy(&eight, reinterpret_cast<const float*>(&vector) + first, sizeof eight);
    lanes |= _mm256_movemask_ps(_mm256_cmp_ps(eight, __m256{}, _CMP_NEQ_UQ)) << first;
  }
  return lanes;
}

inline float sum_of_lanes(Vector vector) {
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
    for (int64_t lane = 0; lane < half; ++lane) vector[lane] += vector[lane + half];
  }
  return vector[0];
}

inline Vector square_root(Vector vector) {
  for (int64_t lane = 0; lane < kLanes; ++lane) vector[lane] = __builtin_sqrtf(vector[lane]);
  return vector;
}

// To two units in the last place. Zero below -87.7, infinite above 88.3, and NaN stays NaN.
inline Vector exp(Vector x) {
  x = splat(-88) > x ? splat(-88) : x;
  x = splat(89) < x ? splat(89) : x;

  // x = n ln 2 + rest. Adding 1.5 * 2^23 rounds n to an integer, and leaves it in the lowest bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Vector biased = x * std::numbers::log2e_v<float> + kRounder;
  const Vector n = biased - kRounder;
  // ln 2 comes in two parts, the first so short that its product with n is exact.
  constexpr float kHead = 355.0F / 512;
  constexpr auto kTail = static_cast<float>(std::numbers::ln2 - kHead);
  const Vector rest = x - n * kHead - n * kTail;

  Vector series = splat(1.0F / 5040);
  series = series * rest + 1.0F / 720;
  series = series * rest + 1.0F / 120;
  series = series * rest + 1.0F / 24;
  series = series * rest + 1.0F / 6;
  series = series * rest + 0.5F;
  series = series * rest + 1;
  series = series * rest + 1;
  return series * std::bit_cast<Vector>(std::bit_cast<Integers>(biased) << 23);
}

template <class Element>
Strided<Element> transposed(Strided<Element> matrix) {
  return {matrix.data, matrix.column_stride, matrix.row_stride};
}

inline Input as_input(Output matrix) {
  return {matrix.data, matrix.row_stride, matrix.column_stride};
}

}  // namespace cpu::DSHOST_ISA
