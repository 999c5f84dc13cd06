#include "plugins/callback/logger/csv.hpp"

#include <algorithm>
#include <cmath>

#include "plugins/callback/logger/row.hpp"
#include "scratch.hpp"

namespace dshost::logger {
namespace {

class LoggerCsv : public Scratch {
 protected:
  void SetUp() override {
    Scratch::SetUp();
    history.emplace(folder / "metrics.jsonl");
    csv.rewrite(*history);
  }

  void log(const std::string& metric, double value = 0.5) {
    const char* name = metric.c_str();
    ++progress.step;
    const dsh_event event{.metric_count = 1, .metric_names = &name, .metric_values = &value};
    history->append(format_row(progress, event));
    csv.follow(*history);
  }

  dsh_progress progress{};
  std::optional<History> history;
  Csv csv{folder / "metrics.csv"};
};

TEST_F(LoggerCsv, TellsAbsentFromNotFiniteAndANameFromItsPrefix) {
  log("ab");
  log("a", NAN);
  log("ab", -2);
  EXPECT_EQ(contents(csv.path()), "step,epoch,ab,a\r\n1,0,0.5,\r\n2,0,,NaN\r\n3,0,-2,\r\n");
}

TEST_F(LoggerCsv, NoNameBecomesAFormulaANumberOrTwoCells) {
  std::string header = "step,epoch";
  for (const auto& [name, cell] :
       std::initializer_list<std::pair<const char*, const char*>>{{"=1+1", "'=1+1"},
                                                                  {"+a", "'+a"},
                                                                  {"-a", "'-a"},
                                                                  {"@a", "'@a"},
                                                                  {" =a", "' =a"},
                                                                  {"'a", "''a"},
                                                                  {"\t=a", "\"'\t=a\""},
                                                                  {"\r=a", "\"'\r=a\""},
                                                                  {"1/2", "'1/2"},
                                                                  {"1e5", "'1e5"},
                                                                  {"2nd/a=b", "2nd/a=b"},
                                                                  {"a,=b", "\"a,=b\""},
                                                                  {"a;=b", "\"a;=b\""},
                                                                  {R"(a": 1}\)", R"("a"": 1}\")"},
                                                                  {R"(\u0041)", R"("\u0041")"}}) {
    log(name);
    header.append(",").append(cell);
  }
  EXPECT_EQ(contents(csv.path()).substr(0, header.size() + 2), header + "\r\n");
}

TEST_F(LoggerCsv, IsMadeAnewIfSomethingElseChangesIt) {
  log("a");
  std::ofstream(csv.path()) << "saved by a spreadsheet";
  log("a");
  EXPECT_EQ(contents(csv.path()), "step,epoch,a\r\n1,0,0.5\r\n2,0,0.5\r\n");
}

TEST_F(LoggerCsv, ANewNameInEveryRowIsRewrittenEverMoreRarely) {
  constexpr int kRows = 400;
  int rewrites = 0;
  for (int i = 0; i < kRows; ++i) {
    log("metric" + std::to_string(i));
    rewrites += csv.is_current() ? 1 : 0;
  }
  EXPECT_LT(rewrites, 50);
  EXPECT_GT(std::ranges::count(contents(csv.path()), '\n'), kRows * 3 / 4);
}

TEST_F(LoggerCsv, SpellsNumbersAsTheFirstReleasesHistoryDoes) {
  history->append("{\"step\": 1, \"epoch\": 0, \"\xff\\u000a\": -0, \"b\": 0.10000000000000001}\n");
  history->append("no row\n");
  csv.rewrite(*history);
  EXPECT_EQ(contents(csv.path()),
            "\uFEFFstep,epoch,\"\uFFFD\n\",b\r\n1,0,-0,0.10000000000000001\r\n");
}

TEST_F(LoggerCsv, HasAColumnThatAppearsLateInALongHistory) {
  std::string rows;
  std::string expected = "step,epoch,late\r\n";
  for (int i = 0; i < 25'000; ++i) {
    rows += "{\"step\": 1, \"epoch\": 0}\n";
    expected += "1,0,\r\n";
  }
  history->append(rows + "{\"step\": 2, \"epoch\": 0, \"late\": 3}\n");
  csv.rewrite(*history);
  EXPECT_TRUE(contents(csv.path()) == expected + "2,0,3\r\n");
}

}  // namespace
}  // namespace dshost::logger
