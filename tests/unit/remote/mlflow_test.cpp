#include <gmock/gmock.h>

#include <random>

#include "folder.hpp"
#include "plugins/callback/mlflow/journal.hpp"
#include "plugins/callback/mlflow/names.hpp"

namespace dshost::mlflow {
namespace {

TEST(Keys, AreKeptWhereMlflowTakesThem) {
  for (const char* name : {"val/loss", "a b:c-d_e.f", "perte/é", "損失", ".a/..b"}) {
    EXPECT_EQ(key_for(name), name);
  }
}

TEST(Keys, HaveOneUnderscoreForEachCharacterThatIsRefused) {
  EXPECT_THAT(key_for("a=क😀é"), testing::StartsWith("a___é-"));
  EXPECT_THAT(folder_for("a/é"), testing::StartsWith("a__-"));
  // An overlong slash, a surrogate, and a character that is cut short.
  EXPECT_THAT(key_for("a\xC0\xAF"
                      "b\xED\xA0\x80"
                      "c\xE6\x90"),
              testing::MatchesRegex("a_+b_+c_+-[0-9a-f]+"));
}

TEST(Keys, AreDistinctAndShortRelativePaths) {
  const std::vector<std::string> pieces{
      "a", "_", "/", ".", "..", "=", ",", "\"", "é", "\xC3", "\x80", "😀", std::string(130, 'x')};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  std::map<std::string, std::string> names;
  for (int i = 0; i < 3000; ++i) {
    std::string name;
    for (size_t count = random() % 6; count > 0; --count) name += pieces[random() % pieces.size()];
    const std::string key = key_for(name);
    ASSERT_EQ(names.try_emplace(key, name).first->second, name);
    ASSERT_LE(key.size(), kLongestKey);
    ASSERT_EQ(std::filesystem::path(key).lexically_normal().string(), key);
    ASSERT_FALSE(key.starts_with('/') || key.starts_with("..") || key.ends_with('/')) << key;
    ASSERT_EQ(key.find_first_of("=,\""), std::string::npos);
    ASSERT_NO_THROW(nlohmann::json(key).dump()) << "it is not UTF-8";
  }
}

class Journals : public InFolder {
 protected:
  std::vector<int64_t> steps() const {
    std::vector<int64_t> found;
    journal.read(0, [&](const nlohmann::json& record, uint64_t) {
      found.push_back(record["step"]);
      return true;
    });
    return found;
  }

  const Journal journal{root, "id"};
};

TEST_F(Journals, AResumeTakesBackWhatFollowedTheCheckpoint) {
  JournalWriter writer(journal, 0, 0);
  writer.append(5, "metrics", {{"a", 1}});
  const uint64_t saved = writer.length();
  writer.append(5, "metrics", {{"b", 1}});
  journal.record({.sent = writer.length()});

  const JournalWriter resumed(journal, 5, saved);
  EXPECT_THAT(steps(), testing::ElementsAre(5));
  EXPECT_EQ(journal.delivery().sent, saved);
}

TEST_F(Journals, OneThatWasCutShortKeepsItsWholeRecords) {
  JournalWriter writer(journal, 0, 0);
  for (const int step : {1, 2, 3}) writer.append(step, "metrics", {{"a", 1}});
  std::filesystem::resize_file(journal.file(), writer.length() - 1);

  JournalWriter(journal, 3, writer.length()).append(4, "metrics", {{"a", 1}});
  EXPECT_THAT(steps(), testing::ElementsAre(1, 2, 4));
}

}  // namespace
}  // namespace dshost::mlflow
