#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cmath>
#include <fstream>
#include <random>
#include <sstream>

#include "plugins/callback/logger/history.hpp"
#include "plugins/callback/logger/row.hpp"

namespace dshost::logger {
namespace {

std::string row(int64_t step, const char* name = "loss", double value = 0.5) {
  const dsh_progress progress{.step = step, .epoch = 1};
  const dsh_event event{.metric_count = 1, .metric_names = &name, .metric_values = &value};
  return format_row(progress, event);
}

std::string number(double value) {
  const std::string text = row(0, "x", value);
  const size_t start = text.rfind(' ') + 1;
  return text.substr(start, text.find('}') - start);
}

TEST(LoggerRow, IsOneJsonObjectOnOneLine) {
  EXPECT_EQ(row(7), "{\"step\": 7, \"epoch\": 1, \"loss\": 0.5}\n");
}

TEST(LoggerRow, NumbersAreShortWhereTheyCanBe) {
  EXPECT_EQ(number(0.1), "0.1");
  EXPECT_EQ(number(3e-5), "3e-05");
  EXPECT_EQ(number(65536), "65536");
  EXPECT_EQ(number(1.0 / 3), "0.3333333333333333");
  EXPECT_EQ(number(0.1 + 0.2), "0.30000000000000004");
}

TEST(LoggerRow, EveryFiniteDoubleRoundTrips) {
  for (unsigned seed = 0; seed < 5; ++seed) {
    std::mt19937_64 random(seed);
    for (int i = 0; i < 2000; ++i) {
      const auto value = std::bit_cast<double>(random());
      if (!std::isfinite(value)) continue;
      ASSERT_EQ(std::strtod(number(value).c_str(), nullptr), value);
    }
  }
}

TEST(LoggerRow, NonFiniteValuesAreNull) {
  EXPECT_EQ(number(NAN), "null");
  EXPECT_EQ(number(-INFINITY), "null");
}

TEST(LoggerRow, NamesAreEscapedAndCannotHideTheStep) {
  EXPECT_NE(row(1, "\"a\\\n%sé").find(R"("\"a\\\n%sé": )"), std::string::npos);
  EXPECT_NE(row(1, "step").find(R"("logged/step": 0.5)"), std::string::npos);
}

TEST(LoggerRow, ANameThatIsNotUtf8StillGivesJson) {
  EXPECT_EQ(row(1, "a\xff,\n"), "{\"step\": 1, \"epoch\": 1, \"a\uFFFD,\\n\": 0.5}\n");
}

TEST(LoggerRow, OfMediaHasItsFieldsInOrder) {
  const std::array edges{0.0, 0.5, 1.0};
  const std::array<int64_t, 2> counts{3, 4};
  dsh_histogram histogram{.bucket_count = 2,
                          .edges = edges.data(),
                          .counts = counts.data(),
                          .non_finite = 1,
                          .sum = 2.5,
                          .sum_of_squares = INFINITY};
  const dsh_media_item item{.kind = DSH_MEDIA_HISTOGRAM,
                            .name = "h",
                            .from = DSH_MEDIA_EVERY_RANK,
                            .rank = 1,
                            .step = 2,
                            .time = 1798208999.1234,
                            .histogram = &histogram};
  EXPECT_EQ(format_media_row(item),
            R"({"step": 2, "epoch": 0, "time": 1798208999.123, "name": "h", "rank": 1, )"
            R"("kind": "histogram", "edges": [0, 0.5, 1], "counts": [3, 4], "non_finite": 1, )"
            R"("sum": 2.5, "sum_of_squares": null})"
            "\n");
  EXPECT_EQ(step_of_row(format_media_row(item)), 2);
  histogram = {};
  EXPECT_NE(format_media_row(item).find(R"("edges": [], "counts": [], )"), std::string::npos);
}

class LoggerHistory : public testing::Test {
 protected:
  void TearDown() override { unlink(path.c_str()); }

  void open_with(const std::string& text) {
    std::ofstream(path) << text;
    history.emplace(path);
  }

  [[nodiscard]] std::string contents() const {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
  }

  std::string path = testing::TempDir() + "dshost-history-" + std::to_string(getpid());
  std::optional<History> history;
  std::string second = row(2);
  Mark after_second{static_cast<int64_t>(row(1).size() + second.size()), second};
};

TEST_F(LoggerHistory, CuttingToAMarkDropsLaterRowsOfTheSameStep) {
  open_with(row(1) + row(2) + row(2, "val/loss") + "{\"st");
  ASSERT_TRUE(history->holds(after_second));
  history->cut_to(after_second);
  history->append(row(3));
  EXPECT_EQ(contents(), row(1) + row(2) + row(3));
  EXPECT_EQ(history->end().length, contents().size());
}

TEST_F(LoggerHistory, AMarkIsNotFoundInAShorterOrAnotherFile) {
  open_with(row(1));
  EXPECT_FALSE(history->holds(after_second));
  open_with(row(1) + row(2, "loss", 0.7) + row(3));
  EXPECT_FALSE(history->holds(after_second));
}

TEST_F(LoggerHistory, CuttingByStepKeepsTheWholeRowsOfAFileTornAnywhere) {
  const std::string whole = row(1) + row(2) + row(3);
  for (size_t length = 0; length <= whole.size(); ++length) {
    open_with(whole.substr(0, length));
    history->cut_after(2);
    history->append(row(9));
    const size_t kept = std::min<size_t>(length / second.size(), 2);
    ASSERT_EQ(contents(), whole.substr(0, kept * second.size()) + row(9)) << length;
    ASSERT_TRUE(history->holds(history->end()));
  }
}

TEST_F(LoggerHistory, CuttingByStepStopsAtZerosLeftByAPowerCut) {
  open_with(row(1) + std::string(5, '\0') + row(2));
  history->cut_after(2);
  EXPECT_EQ(contents(), row(1));
}

TEST_F(LoggerHistory, CuttingByStepKeepsTheFirstReleasesRowsWithOddNames) {
  const std::string odd = "{\"step\": 1, \"epoch\": 0, \"\xff\\u000a\": 1}\n";
  open_with(odd + row(2) + row(3));
  history->cut_after(2);
  EXPECT_EQ(contents(), odd + row(2));
}

TEST_F(LoggerHistory, AFullDiskIsReportedAtOnce) {
  try {
    History("/dev/full").append(row(1));
    ADD_FAILURE() << "the row was taken";
  } catch (const std::system_error& error) {
    EXPECT_EQ(error.code(), std::errc::no_space_on_device);
  }
}

}  // namespace
}  // namespace dshost::logger
