#include "plugins/data/tensors/npy.hpp"
#include "plugins/data/tensors/table.hpp"
#include "tests/unit/store/fixture.hpp"

namespace dshost::store {
namespace {

using TensorsPlugin = StoreTest;

// Stands where the core does, and keeps the tensors that a plugin allocates.
struct Recorder : dsh_batch_request {
  struct Recorded {
    std::vector<int64_t> shape;
    std::vector<int32_t> values;
  };

  Recorder(const tensors::Table& table, const std::vector<int64_t>& wanted)
      : dsh_batch_request{.size = DSH_BATCH_REQUEST_SIZE,
                          .count = wanted.size(),
                          .keys = wanted.data(),
                          .allocate = record} {
    table.load(BatchRequest(Host(nullptr), *this));
  }

  static dsh_error* record(const dsh_batch_request* request, const char* name, const char* dtype,
                           const int64_t* shape, uint64_t dimensions, void** data) {
    EXPECT_STREQ(dtype, "I32");
    Recorded& tensor = static_cast<const Recorder*>(request)->batch[name];
    tensor.shape.assign(shape, shape + dimensions);
    tensor.values.resize(safetensors::count_elements(tensor.shape));
    *data = tensor.values.data();
    return nullptr;
  }

  mutable std::map<std::string, Recorded> batch;
};

TEST_F(TensorsPlugin, TrimsOnlyTheNamedTensorsToEachBatchsLongest) {
  const std::vector<int32_t> rows{0, 1, 2, 3, 4, 5, 10, 11, 12, 13, 14, 15, 20, 21, 22, 23, 24, 25};
  write_tensors(
      scratch / "train.safetensors",
      {piece_of("frames", "I32", {3, 3, 2}, 0, rows), piece_of("kept", "I32", {3, 6}, 0, rows),
       piece_of<int32_t>("lengths", "I32", {3}, 0, {1, 3, 2})});
  tensors::Table table = *tensors::Table::open(scratch, "train");
  table.trim("frames");

  const auto batch = Recorder(table, {2, 0}).batch;
  EXPECT_THAT(batch.at("frames").shape, ElementsAre(2, 2, 2));
  EXPECT_THAT(batch.at("frames").values, ElementsAre(20, 21, 22, 23, 0, 1, 2, 3));
  EXPECT_THAT(batch.at("kept").values, ElementsAre(20, 21, 22, 23, 24, 25, 0, 1, 2, 3, 4, 5));
  EXPECT_THAT(batch.at("lengths").values, ElementsAre(2, 1));
  EXPECT_THAT(Recorder(table, {0}).batch.at("frames").values, ElementsAre(0, 1));
  EXPECT_THROW(Recorder(table, {3}), std::out_of_range);
}

TEST_F(TensorsPlugin, RefusesEveryTruncationOfAnNpyFile) {
  const std::string header = "{'descr': '<u2', 'fortran_order': True, 'shape': (2L, 1L), }\n";
  const std::string text =
      std::string("\x93NUMPY\x01\0", 8) + static_cast<char>(header.size()) + '\0' + header + "abcd";
  const auto bytes = std::as_bytes(std::span(text));
  const safetensors::Tensor tensor = tensors::parse_npy(bytes);
  EXPECT_EQ(tensor.dtype, "U16");
  EXPECT_THAT(tensor.shape, ElementsAre(2, 1));
  for (size_t size = 1; size < bytes.size(); ++size) {
    EXPECT_THAT(error_of([&] { tensors::parse_npy(bytes.first(size)); }), HasSubstr("truncated"));
  }
}

}  // namespace
}  // namespace dshost::store
