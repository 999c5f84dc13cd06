#include "plugins/accelerator/cpu/shared_memory/sums.hpp"

#include <gmock/gmock.h>
#include <pmmintrin.h>

#include <cstdint>
#include <vector>

namespace cpu::shared_memory {
namespace {

using testing::Each;

// Long enough for the vector loop and the tail. The first term receives the result.
template <class T>
std::vector<T> sum(Element element, std::initializer_list<T> values) {
  std::vector<std::vector<T>> rows;
  std::vector<const std::byte*> terms;
  rows.reserve(values.size());
  for (const T value : values) {
    terms.push_back(reinterpret_cast<const std::byte*>(rows.emplace_back(523, value).data()));
  }
  add(element, terms, rows[0].size() * sizeof(T), reinterpret_cast<std::byte*>(rows[0].data()));
  return rows[0];
}

TEST(Sums, GoFromTheFirstTermToTheLast) {
  EXPECT_THAT(sum<float>(Element::kFloat32, {1e8, 1, -1e8, 2}), Each(2));
  EXPECT_THAT(sum<double>(Element::kFloat64, {1e17, 1, -1e17, 2}), Each(2));
}

TEST(Sums, OfIntegersWrap) {
  EXPECT_THAT(sum<int8_t>(Element::kInt8, {100, 100, -3}), Each(-59));
  EXPECT_THAT(sum<int32_t>(Element::kInt32, {INT32_MAX, 1}), Each(INT32_MIN));
  EXPECT_THAT(sum<int64_t>(Element::kInt64, {INT64_MAX, -2}), Each(INT64_MAX - 2));
}

TEST(Sums, OfSixteenBitsAreRoundedAfterEachTerm) {
  // 256 + 1 + 1 and 2048 + 1 + 1, where each 1 is lost.
  EXPECT_THAT(sum<uint16_t>(Element::kBFloat16, {0x4380, 0x3f80, 0x3f80}), Each(0x4380));
  EXPECT_THAT(sum<uint16_t>(Element::kFloat16, {0x6800, 0x3c00, 0x3c00}), Each(0x6800));
  // The largest half, twice, is infinite.
  EXPECT_THAT(sum<uint16_t>(Element::kFloat16, {0x7bff, 0x7bff, 0xfbff}), Each(0x7c00));
}

TEST(Sums, KeepDenormalsWhateverTheThreadsMode) {
  constexpr uint32_t kSmallestDenormal = 1;
  const unsigned int usual = _mm_getcsr();
  const unsigned int flushing = usual | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON;
  _mm_setcsr(flushing);
  const auto bits = sum<uint32_t>(Element::kFloat32, {kSmallestDenormal, kSmallestDenormal});
  const unsigned int afterwards = _mm_getcsr();
  _mm_setcsr(usual);
  EXPECT_THAT(bits, Each(2));
  EXPECT_EQ(afterwards, flushing);
}

}  // namespace
}  // namespace cpu::shared_memory
