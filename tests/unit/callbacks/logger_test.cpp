#include <gtest/gtest.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <memory>
#include <random>
#include <sstream>

extern "C" {
#include "plugins/callback/logger/history.h"
#include "plugins/callback/logger/row.h"
}

namespace {

std::string row(int64_t step, const char* name = "loss", double value = 0.5) {
  const dsh_progress progress{.step = step, .epoch = 1};
  const dsh_event event{.metric_count = 1, .metric_names = &name, .metric_values = &value};
  const std::unique_ptr<char, decltype(&std::free)> text(format_row(&progress, &event), std::free);
  return text.get();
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
  EXPECT_NE(row(1, "\"a\\\n%sé").find(R"("\"a\\\u000a%sé": )"), std::string::npos);
  EXPECT_NE(row(1, "step").find(R"("logged/step": 0.5)"), std::string::npos);
}

class LoggerHistory : public testing::Test {
 protected:
  void TearDown() override {
    history_close(&history);
    unlink(path.c_str());
  }

  void open_with(const std::string& text) {
    history_close(&history);
    std::ofstream(path) << text;
    ASSERT_TRUE(history_open(&history, path.c_str()));
  }

  bool append(const std::string& text) { return history_append(&history, strdup(text.c_str())); }

  [[nodiscard]] std::string contents() const {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
  }

  std::string path = testing::TempDir() + "dshost-history-" + std::to_string(getpid());
  History history{};
  std::string second = row(2);
  Mark after_second{static_cast<int64_t>(row(1).size() + second.size()), second.data()};
};

TEST_F(LoggerHistory, CuttingToAMarkDropsLaterRowsOfTheSameStep) {
  open_with(row(1) + row(2) + row(2, "val/loss") + "{\"st");
  ASSERT_TRUE(history_holds(&history, &after_second));
  ASSERT_TRUE(history_cut_to(&history, &after_second));
  ASSERT_TRUE(append(row(3)));
  EXPECT_EQ(contents(), row(1) + row(2) + row(3));
  EXPECT_EQ(history.end.length, contents().size());
}

TEST_F(LoggerHistory, AMarkIsNotFoundInAShorterOrAnotherFile) {
  open_with(row(1));
  EXPECT_FALSE(history_holds(&history, &after_second));
  open_with(row(1) + row(2, "loss", 0.7) + row(3));
  EXPECT_FALSE(history_holds(&history, &after_second));
}

TEST_F(LoggerHistory, CuttingByStepKeepsTheWholeRowsOfAFileTornAnywhere) {
  const std::string whole = row(1) + row(2) + row(3);
  for (size_t length = 0; length <= whole.size(); ++length) {
    open_with(whole.substr(0, length));
    ASSERT_TRUE(history_cut_after(&history, 2));
    ASSERT_TRUE(append(row(9)));
    const size_t kept = std::min<size_t>(length / second.size(), 2);
    ASSERT_EQ(contents(), whole.substr(0, kept * second.size()) + row(9)) << length;
    ASSERT_TRUE(history_holds(&history, &history.end));
  }
}

TEST_F(LoggerHistory, CuttingByStepStopsAtZerosLeftByAPowerCut) {
  open_with(row(1) + std::string(5, '\0') + row(2));
  ASSERT_TRUE(history_cut_after(&history, 2));
  EXPECT_EQ(contents(), row(1));
}

TEST_F(LoggerHistory, AFullDiskIsReportedAtOnce) {
  ASSERT_TRUE(history_open(&history, "/dev/full"));
  EXPECT_FALSE(append(row(1)));
  EXPECT_EQ(errno, ENOSPC);
}

}  // namespace
