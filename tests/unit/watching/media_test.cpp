#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <dshost/sdk/utf8.hpp>
#include <random>
#include <set>

#include "core/media/encode.hpp"

namespace dshost::media {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

Histogram histogram_of(const std::vector<double>& values) {
  return encode_histogram({DSH_ARRAY_F64, values.data(), {std::ssize(values)}}).histogram;
}

void expect_counts_to_match_edges(const std::vector<double>& values) {
  const Histogram histogram = histogram_of(values);
  ASSERT_TRUE(std::ranges::is_sorted(histogram.edges));
  std::vector<int64_t> counts(histogram.counts.size());
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    const auto above = std::upper_bound(histogram.edges.begin(), histogram.edges.end() - 1, value);
    ++counts.at(above - histogram.edges.begin() - 1);
  }
  EXPECT_EQ(histogram.counts, counts);
}

TEST(MediaHistogram, EachValueIsCountedBetweenItsEdgesOnAnyScale) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937_64 random(seed);
    std::vector<double> any(200);
    std::vector<double> tenths(200);
    std::ranges::generate(any, [&] { return std::bit_cast<double>(random()); });
    std::ranges::generate(tenths, [&] { return static_cast<double>(random() % 65) / 10; });
    expect_counts_to_match_edges(any);
    expect_counts_to_match_edges(tenths);
  }
  expect_counts_to_match_edges({-DBL_MAX, 0, DBL_MAX});
  expect_counts_to_match_edges({0, DBL_TRUE_MIN});
  expect_counts_to_match_edges({1, 1 + DBL_EPSILON});
}

TEST(MediaHistogram, EqualValuesShareOneBucketAndNonFiniteOnesHaveNone) {
  const Histogram equal = histogram_of({3, NAN, 3});
  EXPECT_THAT(equal.edges, ElementsAre(3, 3));
  EXPECT_THAT(equal.counts, ElementsAre(2));
  const Histogram none = histogram_of({NAN, -HUGE_VAL});
  EXPECT_THAT(none.edges, IsEmpty());
  EXPECT_EQ(none.non_finite, 2);
  EXPECT_THAT(histogram_of({}).counts, IsEmpty());
}

auto refused(const char* words) { return ThrowsMessage<std::invalid_argument>(HasSubstr(words)); }

auto image_of(const std::vector<int64_t>& shape) {
  return [=] { check_image({.shape = shape}); };
}

TEST(MediaImage, WrongShapesAreRefusedWithTheFix) {
  EXPECT_THAT(image_of({784}), refused("an image is [H, W]"));
  EXPECT_THAT(image_of({16, 32, 32, 3}), refused("movedim"));
  EXPECT_THAT(image_of({16, 28, 28}), refused("reshape({-1, 1, H, W})"));
  EXPECT_THAT(image_of({0, 3, 8, 8}), refused("empty"));
  EXPECT_THAT(image_of({-8, -8}), refused("no array"));
  EXPECT_THAT(image_of({INT64_MAX, 4}), refused("no array"));
}

TEST(MediaImage, TheLimitIsExactAndCountsAGridsGaps) {
  EXPECT_NO_THROW(image_of({4, 8192, 8192})());
  EXPECT_THAT(image_of({8192, 8193}), refused("limit"));
  EXPECT_THAT(image_of({1, 32769}), refused("limit"));
  EXPECT_THAT(image_of({4, 1, 4096, 4096}), refused("limit"));
}

TEST(MediaAudio, WrongShapesTypesAndRatesAreRefused) {
  const auto audio = [](const Array& samples, int32_t rate) {
    return [=] { check_audio(samples, rate); };
  };
  EXPECT_THAT(audio({.shape = {16000, 2}}, 16000), refused("[channels, frames]"));
  EXPECT_THAT(audio({.shape = {0}}, 16000), refused("empty"));
  EXPECT_THAT(audio({.shape = {(1 << 27) + 1}}, 16000), refused("limit"));
  EXPECT_THAT(audio({.type = DSH_ARRAY_U8, .shape = {8}}, 16000), refused("bytes"));
  EXPECT_THAT(audio({.shape = {8}}, 0), refused("sample rate"));
}

TEST(MediaItem, SurvivesTheTripBetweenRanks) {
  const Item item{.kind = DSH_MEDIA_SCALAR,
                  .name = "é",
                  .rank = 3,
                  .time = 1798208999.125,
                  .data = {0, 255},
                  .histogram = histogram_of({0.1, 7}),
                  .value = NAN};
  const Item back = unpack(pack({item})).at(0);
  EXPECT_EQ(back.digest(), item.digest());
  EXPECT_EQ(back.time, item.time);
  EXPECT_EQ(back.histogram.edges, item.histogram.edges);
  EXPECT_TRUE(std::isnan(back.value));
}

TEST(MediaItem, AnyNameGivesASafeFileOfItsOwn) {
  std::set<std::string> files;
  const std::vector<std::string> names{
      "..", "/", "../../a", "-rf", "a/b", "a_b", "損", "é", "index.jsonl", std::string(1024, 'a')};
  for (const std::string& name : names) {
    Item{.name = name}.lend([&](const dsh_media_item& item) { files.insert(item.file_name); });
  }
  EXPECT_EQ(files.size(), names.size());
  EXPECT_THAT(
      files,
      testing::Each(testing::MatchesRegex("[a-z_][a-z_-]{0,79}/step-00000000-[0-9a-f]{16}[.]txt")));
}

TEST(MediaText, BytesThatAreNotUtf8AreReplacedAndZerosKept) {
  using std::string_literals::operator""s;
  EXPECT_EQ(valid_utf8("é\xff\0\n\xe2\x82"s), "é\uFFFD\0\n\uFFFD"s);
}

// The expected texts are Python's, with errors="replace".
TEST(MediaText, ACharacterCutShortIsOneReplacementAndEachStrayByteAnother) {
  EXPECT_EQ(valid_utf8("\xf0\x9f\x98x\xe2é😀"), "\uFFFDx\uFFFDé😀");
  EXPECT_EQ(valid_utf8("\xc0\x80"), "\uFFFD\uFFFD");
  EXPECT_EQ(valid_utf8("\xed\xa0\x80"), "\uFFFD\uFFFD\uFFFD");
  EXPECT_EQ(valid_utf8("\xf4\x90\x80"), "\uFFFD\uFFFD\uFFFD");
}

}  // namespace
}  // namespace dshost::media
