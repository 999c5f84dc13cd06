// The tensors of one split or one source, mapped from their files. A sample is a row of each.
// A tensor NAME.lengths has NAME cut to each batch's longest row.
// With a tensor sampler.draws, each sample of an epoch is a row drawn at random, with replacement.
// A tensor sampler.weights is not part of the samples either, but says how often to draw each.
#pragma once

#include <cstdint>
#include <dshost/sdk/data.hpp>
#include <dshost/sdk/mapped_file.hpp>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace dshost::tensors {

struct Column {
  MappedFile file;  // keeps `data` valid
  std::string dtype;
  std::vector<int64_t> shape;
  std::span<const std::byte> data;
  bool column_major = false;
  bool big_endian = false;
  std::vector<int32_t> lengths;  // of each row, if its second dimension is to be cut
};

class Table {
 public:
  // Reads DIRECTORY/SPLIT.safetensors or DIRECTORY/SPLIT/*.npy. Nothing if neither exists.
  static std::optional<Table> open(const std::filesystem::path& directory,
                                   const std::string& split);

  [[nodiscard]] int64_t samples() const;
  [[nodiscard]] const int32_t* lengths() const {
    return lengths_.empty() || !draws_up_to_.empty() ? nullptr : lengths_.data();
  }
  [[nodiscard]] bool has(const std::string& name) const { return columns_.contains(name); }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  // In order of the tensors' names, with repeats.
  [[nodiscard]] std::vector<std::filesystem::path> files() const {
    std::vector<std::filesystem::path> paths;
    paths.reserve(columns_.size());
    for (const auto& [name, column] : columns_) paths.push_back(column.file.path());
    return paths;
  }

  // From now on, cuts that tensor's second dimension to each batch's longest sample.
  void trim(const std::string& name);

  // Empty without a tensor sampler.weights.
  [[nodiscard]] std::vector<double> weights() const;
  // The values of a tensor with one whole number per sample.
  [[nodiscard]] std::vector<int32_t> classes(const std::string& name) const;
  // Empty if the row is drawn at random.
  [[nodiscard]] std::string name_of(int64_t sample) const;

  // Throws unless the rows of both can share a batch.
  void require_layout_of(const Table& other) const;

  struct Row {
    const Table* table;
    int64_t index;
  };
  [[nodiscard]] Row row_of(int64_t sample, uint64_t seed) const;
  static void load(std::span<const Row> rows, const BatchRequest& request);

 private:
  Table(std::filesystem::path path, std::map<std::string, Column> columns);

  std::filesystem::path path_;
  std::map<std::string, Column> columns_;
  std::vector<int32_t> lengths_;
  std::optional<Column> weights_;
  std::vector<double> draws_up_to_;  // the running sum of sampler.draws
};

}  // namespace dshost::tensors
