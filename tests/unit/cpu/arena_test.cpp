#include "plugins/accelerator/cpu/arena.hpp"

#include <dshost/data.h>
#include <gtest/gtest.h>

#include <map>

namespace {

using cpu::Arena;
constexpr size_t kMebibyte = size_t{1} << 20U;

TEST(Arena, LiveBlocksNeverOverlapAndFreedOnesJoinAgain) {
  Arena arena;
  auto random = [draws = uint64_t{0}]() mutable { return dsh_mix(1, draws++); };
  std::map<char*, size_t> live;
  for (int turn = 0; turn < 20'000; ++turn) {
    if (live.size() > random() % 60) {
      const auto victim = std::next(live.begin(), static_cast<int>(random() % live.size()));
      ASSERT_TRUE(arena.free(victim->first));
      live.erase(victim);
      continue;
    }
    const size_t bytes = 1 + random() % (kMebibyte / 2);
    auto* start = static_cast<char*>(arena.allocate(bytes));
    start[0] = start[bytes - 1] = 1;
    const auto [block, is_new] = live.emplace(start, bytes);
    ASSERT_TRUE(is_new);
    const auto after = std::next(block);
    ASSERT_TRUE(after == live.end() || start + bytes <= after->first);
    ASSERT_TRUE(block == live.begin() ||
                std::prev(block)->first + std::prev(block)->second <= start);
  }
  for (const auto& [start, bytes] : live) arena.free(start);
  EXPECT_NE(arena.allocate(Arena::kSegment), nullptr);
  EXPECT_EQ(arena.mapped_bytes(), Arena::kSegment);
}

TEST(Arena, ABlockBetweenLiveOnesServesTheNextOfItsSize) {
  Arena arena;
  arena.allocate(kMebibyte);
  void* middle = arena.allocate(28 * kMebibyte + 5);
  arena.allocate(kMebibyte);
  arena.free(middle);
  EXPECT_EQ(arena.allocate(28 * kMebibyte + 5), middle);
}

TEST(Arena, TensorsThatKeepGrowingLeaveNoTrail) {
  Arena arena;
  for (size_t size = 70; size <= 200; size += 10) arena.free(arena.allocate(size * kMebibyte));
  EXPECT_EQ(arena.mapped_bytes(), 200 * kMebibyte);
}

TEST(Arena, RefusesWhatTheSystemCannotGiveAndBlocksThatAreNotItsOwn) {
  Arena arena;
  EXPECT_EQ(arena.allocate(size_t{1} << 60U), nullptr);
  EXPECT_EQ(arena.allocate(SIZE_MAX), nullptr);
  auto* block = static_cast<char*>(arena.allocate(kMebibyte));
  EXPECT_FALSE(arena.free(block + Arena::kPage));
  EXPECT_FALSE(arena.free(nullptr));
  EXPECT_TRUE(arena.free(block));
  EXPECT_FALSE(arena.free(block));
}

}  // namespace
