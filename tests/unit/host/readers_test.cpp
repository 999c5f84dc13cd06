// Everything that reads bytes which the host did not write.
#include <dshost/directory.h>
#include <elf.h>

#include <cstring>
#include <dshost/sdk/run_layout.hpp>
#include <fstream>
#include <iterator>
#include <random>

#include "host/registry/manifest.hpp"
#include "tests/unit/host/refusal.hpp"

namespace dshost::host {
namespace {

std::vector<char> real_plugin() {
  std::ifstream file(TRIPWIRE_PLUGIN, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

ManifestNote note_in(std::span<const char> bytes) {
  return find_manifest_note(std::as_bytes(bytes));
}

Manifest manifest_of(const std::string& keys, uint16_t abi_minor = DSH_ABI_MINOR) {
  return parse_manifest({.header = {.abi_major = DSH_ABI_MAJOR, .abi_minor = abi_minor},
                         .json = R"({"name": "bell", "kind": "callback", )" + keys + "}"});
}

TEST(ElfNote, IsFoundInARealPlugin) {
  const Manifest manifest = parse_manifest(note_in(real_plugin()));
  EXPECT_EQ(manifest.name, "host_tripwire");
  EXPECT_EQ(manifest.libtorch(), "");
  EXPECT_TRUE(manifest.cluster);
}

TEST(ElfNote, EveryTruncationIsCaught) {
  const std::vector<char> bytes = real_plugin();
  for (size_t size = 1; size < bytes.size(); ++size) {
    EXPECT_REFUSED(note_in(std::span(bytes).first(size)), "truncated");
  }
}

TEST(ElfNote, NotesBeyondTheLimitAreRefused) {
  std::vector<char> bytes = real_plugin();
  bytes.resize(2 * kMaxNoteBytes);
  const Elf64_Phdr huge{.p_type = PT_NOTE, .p_filesz = kMaxNoteBytes + 1};
  std::memcpy(&bytes[sizeof(Elf64_Ehdr)], &huge, sizeof(huge));
  EXPECT_REFUSED(note_in(bytes), "limit of 1 MiB");
}

TEST(ElfNote, DamagedHeadersAndNotesAreReadOrRefused) {
  const std::vector<char> original = real_plugin();
  std::seed_seq seed{1};
  std::mt19937 random(seed);
  int refused = 0;
  for (int round = 0; round < 5000; ++round) {
    std::vector<char> bytes = original;
    for (int hit = 0; hit < 4; ++hit) bytes[random() % 1024] = static_cast<char>(random());
    try {
      EXPECT_FALSE(parse_manifest(note_in(bytes)).name.empty());
    } catch (const UsageError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

TEST(Manifest, ErrorsNameTheKey) {
  const auto option = [](const std::string& keys) {
    return manifest_of(R"("options": [{"name": "every", )" + keys + "}]");
  };
  EXPECT_REFUSED(manifest_of(R"("help": 3)"), "'help' must be a string");
  EXPECT_REFUSED(manifest_of(R"("optoins": [])"), "did you mean options?");
  EXPECT_REFUSED(manifest_of(R"("defaults": {})"), "'defaults' is unknown here");
  EXPECT_REFUSED(manifest_of(R"("aliases": {"loud": {"volume": 1}})"), "'aliases.loud.volume'");
  EXPECT_REFUSED(manifest_of(R"("help": )" + std::string(100000, '[')), "nested too deeply");
  EXPECT_REFUSED(option(R"("type": "integer")"), "'options.every.type' must be int, float");
  EXPECT_REFUSED(option(R"("type": "int", "min": 1, "default": 0)"), "'options.every.default'");
  EXPECT_REFUSED(option(R"("type": "choice")"), "'options.every.choices'");
  EXPECT_REFUSED(option(R"("type": "int"}, {"name": "every", "type": "int")"), "appears twice");
}

DeclaredFile file_entry(const std::string& path, const std::string& keys = R"("kind": "log")") {
  return manifest_of(R"("files": [{"path": ")" + path + "\", " + keys + "}]").files.at(0);
}

TEST(Manifest, ACollectionsIndexIsItsSignUnlessItHasAnother) {
  const std::string keys = R"("kind": "collection", "index": "media/index.jsonl")";
  EXPECT_EQ(file_entry("media", keys).kind, DSH_FILE_COLLECTION);
  EXPECT_EQ(file_entry("media", keys).sign, "media/index.jsonl");
  EXPECT_EQ(file_entry("media", keys + R"(, "sign": "media/*.png")").sign, "media/*.png");
  EXPECT_EQ(file_entry("Notes.txt").sign, "");
}

TEST(Manifest, AFileIsOnePlainNameThatDshostDoesNotUse) {
  for (const char* path : {"", "a/b", "/a", "../a", "a*", "a b", "-a", "a\\u0000"}) {
    EXPECT_REFUSED(file_entry(path), "must be one name") << path;
  }
  for (const char* path :
       {".", "..", kRunIdFile, kLockFile, kConfigFile, kSummaryFile, kModelFile,
        kPredictedTensorsFile, kPredictedTextsFile, kCheckpointsFolder, kLogsFolder,
        kSetAsideFolder, kCheckpointManifestFile, "site-defaults.json", "test"}) {
    EXPECT_REFUSED(file_entry(path), "names one of dshost's own files") << path;
  }
  EXPECT_REFUSED(file_entry("a", R"("kind": "log"}, {"path": "a", "kind": "log")"),
                 "appears twice");
  EXPECT_REFUSED(file_entry("a", R"("kind": "diary")"), "'files.a.kind' must be history, log");
  EXPECT_REFUSED(file_entry("a", R"("kind": "log", "sing": "b")"), "did you mean sign?");
}

TEST(Manifest, OnlyACollectionHasAnIndexAndThatLiesInItsFolder) {
  EXPECT_REFUSED(file_entry("a", R"("kind": "collection")"), "must be given with the kind");
  EXPECT_REFUSED(file_entry("a", R"("kind": "log", "index": "a/b")"), "and only then");
  for (const std::string index : {"a", "a/", "ab/c", "b/c", "a/../config.json", "/a/b"}) {
    EXPECT_REFUSED(file_entry("a", R"("kind": "collection", "index": ")" + index + "\""),
                   "must lie in that folder")
        << index;
  }
}

TEST(Manifest, AModelOpensOnlyASuffixThatNoPluginHas) {
  for (const std::string suffix : {"onnx", ".", ".so", "./a"}) {
    EXPECT_REFUSED(
        parse_manifest({.json = R"({"name": "m", "kind": "model", "opens": ")" + suffix + "\"}"}),
        "must be the suffix")
        << suffix;
  }
}

TEST(Manifest, KeysOfALaterAbiAreIgnored) {
  EXPECT_EQ(manifest_of(R"("novelty": 1)", DSH_ABI_MINOR + 1).name, "bell");
}

TEST(Values, IntegersAreWholeTokensInRange) {
  const Option option{.type = OptionType::kInt, .min = -5};
  EXPECT_EQ(parse_value(option, "1e3"), Value(int64_t{1000}));
  EXPECT_EQ(parse_value(option, "-5"), Value(int64_t{-5}));
  EXPECT_EQ(parse_value(option, "9223372036854775807"), Value(INT64_MAX));
  for (const char* text :
       {"", " 1", "1x", "1.5", "1.000", "0x10", "+-1", "1e30", "nan", "9223372036854775808"}) {
    EXPECT_REFUSED(parse_value(option, text), "not a whole number") << text;
  }
  EXPECT_REFUSED(parse_value(option, "-6"), "the minimum is -5");
}

TEST(Values, FloatsAreFiniteAndSurviveTheirText) {
  const Option option{.type = OptionType::kFloat};
  for (const double value : {0.1, 1.0 / 3, -2.5e-300, 65536.0}) {
    EXPECT_EQ(parse_value(option, to_text(value)), Value(value));
  }
  for (const char* text : {"nan", "inf", "1e999", "1f"}) {
    EXPECT_REFUSED(parse_value(option, text), "not a finite number") << text;
  }
  EXPECT_REFUSED(parse_value(option, "0,5"), "has a comma");
}

TEST(Values, DurationsAreSeconds) {
  const Option option{.type = OptionType::kDuration};
  for (const char* text : {"5400", "5400s", "90m", "1.5h", "1h30m", "1:30:00"}) {
    EXPECT_EQ(parse_value(option, text), Value(5400.0)) << text;
  }
  for (const char* text : {"1:30", "1:61:00", "h", "30m1h", "5ms", "1h30"}) {
    EXPECT_REFUSED(parse_value(option, text), "not a duration") << text;
  }
}

TEST(Values, AWrongSecretIsNotRepeated) {
  const Option option{.type = OptionType::kInt, .secret = true};
  EXPECT_THAT([&] { parse_value(option, "hunter2"); },
              testing::ThrowsMessage<UsageError>(testing::Not(testing::HasSubstr("hunter2"))));
}

}  // namespace
}  // namespace dshost::host
