#include "sums.hpp"

#include <xmmintrin.h>

#include <array>
#include <bit>
#include <cstdint>

namespace cpu::shared_memory {
namespace {

using Terms = std::span<const std::byte* const>;

template <class T>
struct Plain {
  using Stored = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

constexpr uint32_t kSign = 0x8000'0000;
constexpr uint32_t kInfinity = 0x7f80'0000;

// A branch, which `?:` on floating-point results stays, would keep the loops from vectorising.
uint32_t pick(bool condition, uint32_t if_true, uint32_t if_false) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (if_true & mask) | (if_false & ~mask);
}

// To the nearest, and a tie to the even one.
uint32_t round_off(uint32_t bits, uint32_t dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1U)) >> dropped;
}

struct BFloat16 {
  using Stored = uint16_t;

  static float widen(uint16_t value) { return std::bit_cast<float>(uint32_t{value} << 16U); }

  static uint16_t narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return pick((bits & ~kSign) > kInfinity, 0x7fc0, round_off(bits, 16));
  }
};

struct Float16 {
  using Stored = uint16_t;

  static float widen(uint16_t value) {
    const uint32_t magnitude = (value & 0x7fffU) << 13U;
    const auto finite = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112F);
    const uint32_t bits = pick((value & 0x7c00U) == 0x7c00, magnitude | kInfinity, finite);
    return std::bit_cast<float>(bits | (value & 0x8000U) << 16U);
  }

  static uint16_t narrow(float value) {
    const uint32_t sign = std::bit_cast<uint32_t>(value) & kSign;
    const uint32_t magnitude = std::bit_cast<uint32_t>(value) ^ sign;
    // The last place of 0.5 is that of a subnormal half, so adding it does the rounding.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
                               std::bit_cast<uint32_t>(0.5F);
    const uint32_t normal = round_off(magnitude - (112U << 23U), 13);
    uint32_t bits = pick(magnitude < std::bit_cast<uint32_t>(0x1p-14F), subnormal, normal);
    bits = pick(magnitude >= std::bit_cast<uint32_t>(0x1p16F), 0x7c00, bits);
    return pick(magnitude > kInfinity, 0x7e00, bits) | sign >> 16U;
  }
};

// A block's totals stay in registers, so memory is passed over once however many terms there are.
template <class Format, size_t Count>
[[gnu::always_inline]] inline void add_block(Terms terms, size_t start, std::byte* out) {
  using Stored = typename Format::Stored;
  std::array<Stored, Count> totals;
  const Stored* values = reinterpret_cast<const Stored*>(terms.front()) + start;
  for (size_t i = 0; i < Count; ++i) totals[i] = values[i];
  for (const std::byte* term : terms.subspan(1)) {
    values = reinterpret_cast<const Stored*>(term) + start;
    for (size_t i = 0; i < Count; ++i) {
      totals[i] = Format::narrow(Format::widen(totals[i]) + Format::widen(values[i]));
    }
  }
  Stored* results = reinterpret_cast<Stored*>(out) + start;
  for (size_t i = 0; i < Count; ++i) results[i] = totals[i];
}

template <class Format>
[[gnu::always_inline]] inline void add_as(Terms terms, size_t bytes, std::byte* out) {
  constexpr size_t kBlock = 256 / sizeof(typename Format::Stored);
  const size_t count = bytes / sizeof(typename Format::Stored);
  size_t done = 0;
  for (; done + kBlock <= count; done += kBlock) add_block<Format, kBlock>(terms, done, out);
  for (; done < count; ++done) add_block<Format, 1>(terms, done, out);
}

[[gnu::target_clones("avx512f", "avx2", "default")]] void add_vectors(Element element, Terms terms,
                                                                      size_t bytes,
                                                                      std::byte* out) {
  switch (element) {
    case Element::kOpaque:
    case Element::kInt8:
      return add_as<Plain<uint8_t>>(terms, bytes, out);
    case Element::kInt32:
      return add_as<Plain<uint32_t>>(terms, bytes, out);
    case Element::kInt64:
      return add_as<Plain<uint64_t>>(terms, bytes, out);
    case Element::kFloat16:
      return add_as<Float16>(terms, bytes, out);
    case Element::kBFloat16:
      return add_as<BFloat16>(terms, bytes, out);
    case Element::kFloat32:
      return add_as<Plain<float>>(terms, bytes, out);
    case Element::kFloat64:
      return add_as<Plain<double>>(terms, bytes, out);
  }
}

}  // namespace

void add(Element element, Terms terms, size_t bytes, std::byte* out) {
  // Which thread adds is a matter of timing, and threads differ in whether they flush denormals.
  const unsigned int callers_mode = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK);
  add_vectors(element, terms, bytes, out);
  _mm_setcsr(callers_mode);
}

}  // namespace cpu::shared_memory
