#include <sys/stat.h>

#include <dshost/sdk/safetensors.hpp>

#include "tests/unit/store/fixture.hpp"

namespace dshost::store {
namespace {

class TensorFiles : public StoreTest {
 protected:
  void spill_raw(const std::string& header, size_t data_bytes) const {
    const uint64_t size = header.size();
    spill(file, std::string(reinterpret_cast<const char*>(&size), sizeof size) + header +
                    std::string(data_bytes, 'x'));
  }

  [[nodiscard]] std::string error() const {
    return error_of([&] { return TensorSet({file}); });
  }

  const fs::path file = scratch / "a.safetensors";
  const fs::path other = scratch / "b.safetensors";
};

std::string entry(const std::string& dtype, const std::string& shape, const std::string& offsets) {
  return R"({"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
}

TEST_F(TensorFiles, AreWrittenAlignedWithWiderTypesFetchedFirst) {
  std::vector<Piece> pieces{piece_of<uint8_t>("odd", "U8", {3}, 0, {1, 2, 3}),
                            floats("scalar", {}, 0, {5}), floats("empty", {0, 4}, 0, {}),
                            piece_of<int64_t>("wide", "I64", {1}, 0, {7})};
  std::vector<std::string> turns;
  for (Piece& piece : pieces) {
    piece.fetch = [&turns, name = piece.name, fetch = piece.fetch] {
      turns.push_back(name);
      return fetch();
    };
  }
  const FileReceipt receipt = write_tensors(file, pieces);
  EXPECT_THAT(turns, ElementsAre("wide", "scalar", "empty", "odd"));
  EXPECT_EQ(receipt.size, fs::file_size(file));
  EXPECT_EQ(receipt.checksum, checksum_file(file));

  const safetensors::File read(file);
  EXPECT_EQ(read.metadata().at("format"), "pt");
  EXPECT_THAT(read.tensors().at("empty").shape, ElementsAre(0, 4));
  for (const auto& [name, tensor] : read.tensors()) {
    const auto address = reinterpret_cast<uintptr_t>(tensor.data.data());
    EXPECT_EQ(address % safetensors::dtype_size(tensor.dtype), 0) << name;
  }
  EXPECT_THAT(read_floats(TensorSet({file}), "scalar", 0, 1), ElementsAre(5));
}

TEST_F(TensorFiles, FreeEachPieceOnceItIsWritten) {
  std::vector<Piece> pieces{floats("first", {1}, 0, {1}), floats("second", {1}, 0, {2})};
  const std::weak_ptr<const void> first = pieces[0].fetch().owner;
  bool freed = false;
  pieces[1].fetch = [&, fetch = pieces[1].fetch] {
    freed = first.expired();
    return fetch();
  };
  write_tensors(file, std::move(pieces));
  EXPECT_TRUE(freed);
}

TEST_F(TensorFiles, GiveAnyRangeOfATensorInPieces) {
  write_tensors(file, {floats("w@1", {2, 3}, 4, {4, 5}), floats("w@1", {2, 3}, 0, {0}),
                       floats("whole@0", {1}, 0, {9})});
  write_tensors(other, {floats("w@1", {2, 3}, 1, {1, 2, 3}), floats("w@1", {2, 3}, 6, {})});
  const TensorSet set({file, other});
  EXPECT_THAT(set.tensors(), ElementsAre(testing::Key("w@1"), testing::Key("whole@0")));
  EXPECT_THAT(set.tensors().at("w@1").shape, ElementsAre(2, 3));
  const std::vector<float> all{0, 1, 2, 3, 4, 5};
  for (int first = 0; first <= 6; ++first) {
    for (int end = first; end <= 6; ++end) {
      EXPECT_EQ(read_floats(set, "w@1", first, end - first),
                std::vector(all.begin() + first, all.begin() + end));
    }
  }
  EXPECT_THAT(error_of([&] { read_floats(set, "w@1", 5, 2); }), HasSubstr("past the end"));
  EXPECT_THAT(error_of([&] { read_floats(TensorSet(), "w", 0, 1); }), HasSubstr("no tensor 'w'"));
}

TEST_F(TensorFiles, MustHoldEachElementOnce) {
  write_tensors(file, {floats("w", {4}, 0, {0, 1})});
  EXPECT_THAT(error(), HasSubstr("pieces of tensor 'w' are missing"));
  write_tensors(other, {floats("w", {4}, 1, {1, 2})});
  EXPECT_THAT(error_of([&] { return TensorSet({file, other}); }), HasSubstr("stored twice"));
  write_tensors(other, {floats("w", {2, 2}, 2, {2, 3})});
  EXPECT_THAT(error_of([&] { return TensorSet({file, other}); }), HasSubstr("different type"));
}

TEST_F(TensorFiles, AreNotReplacedByPiecesThatMakeNoSense) {
  spill(file, "earlier");
  const auto error_for = [&](const std::vector<Piece>& pieces) {
    return error_of([&] { replace_with_tensors(file, pieces); });
  };
  EXPECT_THAT(error_for({floats("w", {2}, 1, {1, 2})}), HasSubstr("outside its shape"));
  EXPECT_THAT(error_for({floats("w", {}, 0, {1}), floats("w", {}, 0, {1})}), HasSubstr("taken"));
  EXPECT_THAT(error_for({floats("__metadata__", {}, 0, {1})}), HasSubstr("taken"));
  EXPECT_THAT(error_for({floats("\xff", {}, 0, {1})}), HasSubstr("not UTF-8"));
  EXPECT_THAT(error_for({piece_of<float>("w", "F64", {}, 0, {1})}), HasSubstr("has 4 bytes"));
  EXPECT_EQ(slurp(file), "earlier");
  EXPECT_THAT(list_names(scratch), ElementsAre("a.safetensors"));
}

TEST_F(TensorFiles, WithAFaultAreRefusedByFileAndCause) {
  struct Fault {
    std::string header;
    size_t data_bytes;
    const char* cause;
  };
  const std::string one = entry("F32", "[1]", "[0,4]");
  const std::string start = R"({"t":)";
  const std::vector<Fault> faults{
      {"[]", 0, "not a JSON object"},
      {start, 0, "malformed"},
      {std::string("{}\0x", 4), 0, "zero byte"},
      {start + std::string(1'000'000, '['), 0, "nested more than 3"},
      {start + "3}", 0, "needs a dtype"},
      {R"({"__metadata__":{"a":1}})", 0, "map names to strings"},
      {start + entry("F31", "[1]", "[0,4]") + "}", 4, "'F31' is not supported"},
      {start + entry("F32", "[-1]", "[0,4]") + "}", 4, "whole numbers"},
      {start + entry("F32", "[1.0]", "[0,4]") + "}", 4, "whole numbers"},
      {start + entry("F32", "[4294967296,4294967296]", "[0,0]") + "}", 0, "over 2^56"},
      {start + entry("F32", "[2]", "[0,4]") + "}", 4, "do not span"},
      {start + entry("F32", "[1]", "[4,0]") + "}", 4, "do not span"},
      {start + entry("F32", "[1]", "[4,8]") + "}", 8, "leave a gap"},
      {start + one + R"(,"u":)" + one + "}", 4, "overlap"},
      {start + one + "}", 3, "truncated"},
      {start + one + "}", 5, "after its last tensor"},
      {R"({"__metadata__":{"whole-shape:t@2":"[2]"},"t@2":)" + one + "}", 4, "outside its whole"},
  };
  for (const Fault& fault : faults) {
    spill_raw(fault.header, fault.data_bytes);
    EXPECT_THAT(error(), testing::AllOf(HasSubstr(file), HasSubstr(fault.cause)));
  }
}

TEST_F(TensorFiles, MayHaveBracketsAndQuotesInNames) {
  write_tensors(file, {floats(R"(a\"[[[[{{{{\)", {1}, 0, {1})});
  EXPECT_THAT(read_floats(TensorSet({file}), R"(a\"[[[[{{{{\)", 0, 1), ElementsAre(1));
}

TEST_F(TensorFiles, ThatAreMissingEmptyOrSomethingElseAreRefused) {
  EXPECT_THAT(error(), HasSubstr("No such file"));
  ASSERT_EQ(::mkfifo(file.c_str(), 0600), 0);
  EXPECT_THAT(error(), HasSubstr("not a regular file"));
  EXPECT_THAT(error_of([&] { replace_file(file, "text"); }), HasSubstr("not a regular file"));
  fs::remove(file);
  spill(file, "");
  EXPECT_THAT(error(), HasSubstr("empty"));
  spill(file, "version https://git-lfs.github.com/spec/v1");
  EXPECT_THAT(error(), HasSubstr("limit of 100 MB"));
}

TEST_F(TensorFiles, AreFoundThroughAHuggingFaceIndex) {
  write_tensors(file, {floats("a", {1}, 0, {1})});
  EXPECT_THAT(read_floats(open_weights(scratch), "a", 0, 1), ElementsAre(1));
  write_tensors(other, {floats("b", {1}, 0, {2})});
  EXPECT_THAT(error_of([&] { open_weights(scratch); }), HasSubstr("several sets"));

  const fs::path index = scratch / "model.safetensors.index.json";
  spill(index, R"({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}})");
  EXPECT_THAT(read_floats(open_weights(scratch), "b", 0, 1), ElementsAre(2));
  EXPECT_EQ(open_weights(index).tensors().size(), 2);
  spill(index, R"({"weight_map": {"b": "a.safetensors"}})");
  EXPECT_THAT(error_of([&] { open_weights(scratch); }), HasSubstr("no shard holds 'b'"));
  spill(index, R"({"weight_map": {"a": "../a.safetensors"}})");
  EXPECT_THAT(error_of([&] { open_weights(scratch); }), HasSubstr("not a file in its folder"));
}

TEST_F(TensorFiles, OfARunAreItsFinalWeightsUnlessItWentOn) {
  const fs::path run = folder.parent_path();
  save(5);
  write_tensors(run / "model.safetensors", {floats("w", {1}, 0, {7})});
  spill(run / "summary.json", R"({"status": "finished", "step": 7})");
  EXPECT_THAT(read_floats(open_weights(run), "w", 0, 1), ElementsAre(7));
  EXPECT_THAT(read_floats(open_weights(folder / "last"), "w", 0, 1), ElementsAre(1));
  save(info_of(9), 9);
  EXPECT_THAT(read_floats(open_weights(run), "w", 0, 1), ElementsAre(9));
  spill(store.path_of(9) / "files/vocab.txt", "a b d");
  EXPECT_THAT(error_of([&] { open_weights(run); }), HasSubstr("damaged"));
}

}  // namespace
}  // namespace dshost::store
