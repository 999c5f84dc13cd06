#include <cmath>
#include <fstream>
#include <numeric>

#include "plugins/data/tensors/npy.hpp"
#include "plugins/data/tensors/tables.hpp"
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

  Recorder(const tensors::Tables& table, const std::vector<int64_t>& wanted,
           uint64_t epochs_seed = 0)
      : dsh_batch_request{.size = DSH_BATCH_REQUEST_SIZE,
                          .seed = epochs_seed,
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

std::string npy_text(const std::string& header, const std::string& data) {
  return std::string("\x93NUMPY\x01\0", 8) + static_cast<char>(header.size()) + '\0' + header +
         data;
}

TEST_F(TensorsPlugin, TrimsOnlyTheNamedTensorsToEachBatchsLongest) {
  const std::vector<int32_t> rows{0, 1, 2, 3, 4, 5, 10, 11, 12, 13, 14, 15, 20, 21, 22, 23, 24, 25};
  write_tensors(
      scratch / "train.safetensors",
      {piece_of("frames", "I32", {3, 3, 2}, 0, rows), piece_of("kept", "I32", {3, 6}, 0, rows),
       piece_of<int32_t>("lengths", "I32", {3}, 0, {1, 3, 2})});
  tensors::Tables table = *tensors::Tables::open(scratch, "train");
  table.all().front().trim("frames");

  const auto batch = Recorder(table, {2, 0}).batch;
  EXPECT_THAT(batch.at("frames").shape, ElementsAre(2, 2, 2));
  EXPECT_THAT(batch.at("frames").values, ElementsAre(20, 21, 22, 23, 0, 1, 2, 3));
  EXPECT_THAT(batch.at("kept").values, ElementsAre(20, 21, 22, 23, 24, 25, 0, 1, 2, 3, 4, 5));
  EXPECT_THAT(batch.at("lengths").values, ElementsAre(2, 1));
  EXPECT_THAT(Recorder(table, {0}).batch.at("frames").values, ElementsAre(0, 1));
  EXPECT_THROW(Recorder(table, {3}), std::out_of_range);
}

TEST_F(TensorsPlugin, ReadsAndTrimsAnArrayInFortranOrderWithBigEndianNumbers) {
  // The element [i][j][k] is 100 i + 10 j + k.
  std::string values;
  for (const int value : {0, 100, 10, 110, 20, 120, 1, 101, 11, 111, 21, 121}) {
    values += std::string(3, '\0') + static_cast<char>(value);
  }
  std::filesystem::create_directory(scratch / "train");
  std::ofstream(scratch / "train/x.npy")
      << npy_text("{'descr': '>i4', 'fortran_order': True, 'shape': (2, 3, 2)}", values);
  std::ofstream(scratch / "train/x.lengths.npy")
      << npy_text("{'descr': '>i4', 'fortran_order': False, 'shape': (2,)}",
                  std::string("\0\0\0\3\0\0\0\2", 8));
  const tensors::Tables table = *tensors::Tables::open(scratch, "train");

  EXPECT_THAT(Recorder(table, {1, 0}).batch.at("x").values,
              ElementsAre(100, 101, 110, 111, 120, 121, 0, 1, 10, 11, 20, 21));
  EXPECT_THAT(Recorder(table, {1}).batch.at("x").values, ElementsAre(100, 101, 110, 111));
}

TEST_F(TensorsPlugin, DrawsRowsAfreshInEachEpochAsOftenAsTheirDrawsSay) {
  write_tensors(scratch / "train.safetensors",
                {piece_of<int32_t>("row", "I32", {5}, 0, {0, 1, 2, 3, 4}),
                 piece_of<int32_t>("lengths", "I32", {5}, 0, {1, 1, 1, 1, 1}),
                 piece_of<double>("sampler.draws", "F64", {5}, 0, {0, 1000, 0, 3000, 0})});
  const tensors::Tables table = *tensors::Tables::open(scratch, "train");
  ASSERT_EQ(table.samples(), 4000);
  EXPECT_EQ(table.lengths(), nullptr);

  std::vector<int64_t> keys(4000);
  std::iota(keys.begin(), keys.end(), 0);
  const std::vector<int32_t> rows = Recorder(table, keys, 1).batch.at("row").values;
  EXPECT_NEAR(std::ranges::count(rows, 1), 1000, 100);
  EXPECT_EQ(std::ranges::count(rows, 1) + std::ranges::count(rows, 3), 4000);
  EXPECT_NE(Recorder(table, keys, 2).batch.at("row").values, rows);
  EXPECT_THAT(Recorder(table, {9, 5}, 1).batch.at("row").values, ElementsAre(rows[9], rows[5]));
}

TEST_F(TensorsPlugin, RefusesDrawsThatAreNoCounts) {
  for (const double draws : {-1.0, 0.0, std::nan(""), 1e300}) {
    write_tensors(scratch / "train.safetensors",
                  {piece_of<double>("sampler.draws", "F64", {1}, 0, {draws})});
    EXPECT_THAT(error_of([&] { tensors::Tables::open(scratch, "train"); }),
                HasSubstr("how often an epoch draws"));
    std::filesystem::remove(scratch / "train.safetensors");
  }
}

TEST_F(TensorsPlugin, RefusesEveryTruncationOfAnNpyFile) {
  const std::string text =
      npy_text("{'descr': '<u2', 'fortran_order': True, 'shape': (2L, 1L), }\n", "abcd");
  const auto bytes = std::as_bytes(std::span(text));
  const safetensors::Tensor tensor = tensors::parse_npy(bytes).tensor;
  EXPECT_EQ(tensor.dtype, "U16");
  EXPECT_THAT(tensor.shape, ElementsAre(2, 1));
  for (size_t size = 1; size < bytes.size(); ++size) {
    EXPECT_THAT(error_of([&] { tensors::parse_npy(bytes.first(size)); }), HasSubstr("truncated"));
  }
}

}  // namespace
}  // namespace dshost::store
