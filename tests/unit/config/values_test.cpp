// A value in a file is read by its option's type.
#include "host/config/config_file.hpp"
#include "tests/unit/host/refusal.hpp"

namespace dshost::host {
namespace {

using enum OptionType;

Value read(const Option& option, const std::string& file, const std::string& text) {
  const Layer layer = parse_config(text, "/configs/" + file);
  return layer.read(option, layer.assignments.at(0));
}

Value yaml(OptionType type, const std::string& value) {
  return read({.type = type}, "c.yaml", "# why\nkey: " + value);
}

Value cell(OptionType type, const std::string& separator_and_value) {
  return read({.type = type}, "c.csv", "a" + separator_and_value);
}

TEST(Switches, TakeTheUsualWordsInAnyCase) {
  for (const char* word : {"true", "True", "TRUE", "yes", "On", "1", "'true'"}) {
    EXPECT_EQ(yaml(kBool, word), Value(true)) << word;
  }
  for (const char* word : {"false", "False", "FALSE", "No", "off", "0"}) {
    EXPECT_EQ(yaml(kBool, word), Value(false)) << word;
  }
  EXPECT_REFUSED(yaml(kBool, "2"), "c.yaml:2: key: '2' is neither true nor false");
}

TEST(Numbers, TakeExponentsUnderscoresAndQuotes) {
  EXPECT_EQ(yaml(kFloat, "1e-3"), Value(0.001));
  EXPECT_EQ(yaml(kFloat, ".5"), Value(0.5));
  EXPECT_EQ(cell(kFloat, ",1.00E-03"), Value(0.001));
  for (const char* text : {"1_000", "1e3", "1000.0", "'1000'", "+1000", "!!int 1000"}) {
    EXPECT_EQ(yaml(kInt, text), Value(int64_t{1000})) << text;
  }
  for (const char* text : {"_1", "1_", "1__0", "1:30", "0x10", "0o10", "1 000", "true"}) {
    EXPECT_REFUSED(yaml(kInt, text), "not a whole number") << text;
  }
  for (const char* text : {".inf", ".nan", "1e999", "5%"}) {
    EXPECT_REFUSED(yaml(kFloat, text), "not a finite number") << text;
  }
}

TEST(Numbers, WithTwoReadingsAreRefused) {
  EXPECT_REFUSED(yaml(kFloat, "0,5"), "has a comma");
  EXPECT_REFUSED(cell(kFloat, ";0,5"), "has a comma");
  EXPECT_REFUSED(yaml(kDuration, "1:30"), "1:30:00");
  EXPECT_REFUSED(yaml(kInt, "010"), "'010' is octal in some versions of YAML");
  EXPECT_REFUSED(yaml(kFloat, "-0_17"), "octal");
  EXPECT_REFUSED(cell(kFloat, ";65.536"), "two readings");
  EXPECT_REFUSED(cell(kInt, ",1.23457E+11"), "rounded by a spreadsheet");
}

TEST(Numbers, ThatOnlyResembleThoseAreRead) {
  EXPECT_EQ(yaml(kDuration, "01:30:00"), Value(5400.0));
  EXPECT_EQ(yaml(kInt, "007"), Value(int64_t{7}));
  EXPECT_EQ(yaml(kInt, "00"), Value(int64_t{0}));
  EXPECT_EQ(yaml(kInt, "'010'"), Value(int64_t{10}));
  EXPECT_EQ(cell(kInt, ",010"), Value(int64_t{10}));
  EXPECT_EQ(cell(kFloat, ",65.536"), Value(65.536));
  EXPECT_EQ(cell(kFloat, ";0.999"), Value(0.999));
  EXPECT_EQ(cell(kInt, ",1.00E+06"), Value(int64_t{1000000}));
}

TEST(Text, StaysAsItWasWritten) {
  for (const std::string text : {"no", "010", "1.10", "1_000", "1e3", "2024-01-02", "None", "$x"}) {
    EXPECT_EQ(yaml(kString, text), Value(text));
    EXPECT_EQ(cell(kString, ";" + text), Value(text));
  }
}

TEST(None, UnsetsAsYamlPythonAndTablesSpellIt) {
  for (const char* text : {"", "~", "null", "None", "none"}) {
    EXPECT_EQ(yaml(kInt, text), Value()) << text;
    EXPECT_EQ(yaml(kPath, text), Value()) << text;
  }
  EXPECT_EQ(cell(kPath, ",NULL"), Value());
  EXPECT_EQ(cell(kString, ","), Value());
  EXPECT_EQ(read({.fallback = std::string()}, "c.csv", "a,"), Value(std::string()));
  EXPECT_REFUSED(read({.type = kInt, .fallback = int64_t{1}}, "c.csv", "a,"), "cannot be unset");
}

TEST(Paths, StartAtTheFilesFolderAndExpandNoVariable) {
  EXPECT_EQ(yaml(kPath, "mes données/a$"), Value(std::string("/configs/mes données/a$")));
  EXPECT_EQ(yaml(kAddress, "s3:bucket"), Value(std::string("s3:bucket")));
  for (const char* text : {"$SCRATCH/runs", "/scratch/$USER", "run-${seed}", "~other/runs"}) {
    EXPECT_REFUSED(yaml(kPath, text), "is not expanded in a file") << text;
  }
}

TEST(Secrets, AreNotRepeatedInMessages) {
  const Option secret{.type = kInt, .secret = true};
  for (const auto& [file, text] :
       std::map<std::string, std::string>{{"a.yaml", "a: 04711"},
                                          {"b.yaml", "a: \"4711"},
                                          {"a.csv", "a,4711,4711"},
                                          {"a.json", R"({"a": "4711)"}}) {
    const auto reading = [&] { read(secret, file, text); };
    EXPECT_THAT(reading,
                testing::ThrowsMessage<UsageError>(testing::Not(testing::HasSubstr("4711"))));
  }
}

}  // namespace
}  // namespace dshost::host
