#include <algorithm>
#include <cmath>

#include "scratch.hpp"

extern "C" {
#include "plugins/callback/logger/csv.h"
}

namespace {

class LoggerCsv : public Scratch {
 protected:
  void SetUp() override {
    Scratch::SetUp();
    ASSERT_TRUE(history_open(&history, (folder / "metrics.jsonl").c_str()));
    ASSERT_TRUE(join_path(csv.path, folder.c_str(), "metrics.csv"));
    ASSERT_TRUE(csv_rewrite(&csv, &history));
  }

  void TearDown() override {
    csv_free(&csv);
    history_close(&history);
    Scratch::TearDown();
  }

  void log(const std::string& metric, double value = 0.5) {
    const char* name = metric.c_str();
    ++progress.step;
    const dsh_event event{.metric_count = 1, .metric_names = &name, .metric_values = &value};
    ASSERT_TRUE(history_append(&history, format_row(&progress, &event)));
    ASSERT_TRUE(csv_follow(&csv, &history));
  }

  dsh_progress progress{};
  History history{};
  Csv csv{};
};

TEST_F(LoggerCsv, TellsAbsentFromNotFiniteAndANameFromItsPrefix) {
  log("ab");
  log("a", NAN);
  log("ab", -2);
  EXPECT_EQ(contents(csv.path), "step,epoch,ab,a\r\n1,0,0.5,\r\n2,0,,NaN\r\n3,0,-2,\r\n");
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
  EXPECT_EQ(contents(csv.path).substr(0, header.size() + 2), header + "\r\n");
}

TEST_F(LoggerCsv, IsMadeAnewIfSomethingElseChangesIt) {
  log("a");
  std::ofstream(csv.path) << "saved by a spreadsheet";
  log("a");
  EXPECT_EQ(contents(csv.path), "step,epoch,a\r\n1,0,0.5\r\n2,0,0.5\r\n");
}

TEST_F(LoggerCsv, ANewNameInEveryRowIsRewrittenEverMoreRarely) {
  constexpr int kRows = 400;
  int rewrites = 0;
  for (int i = 0; i < kRows; ++i) {
    log("metric" + std::to_string(i));
    rewrites += csv.current ? 1 : 0;
  }
  EXPECT_LT(rewrites, 50);
  EXPECT_GT(std::ranges::count(contents(csv.path), '\n'), kRows * 3 / 4);
}

}  // namespace
