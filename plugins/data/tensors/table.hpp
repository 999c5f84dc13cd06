// One split's tensors, mapped from their files. A sample is a row of each.
// A tensor NAME.lengths has NAME cut to each batch's longest row.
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
  std::vector<int32_t> lengths;  // of each row, if its second dimension is to be cut
};

class Table {
 public:
  // Reads DIRECTORY/SPLIT.safetensors or DIRECTORY/SPLIT/*.npy. Nothing if neither exists.
  static std::optional<Table> open(const std::filesystem::path& directory,
                                   const std::string& split);

  [[nodiscard]] int64_t samples() const { return columns_.begin()->second.shape[0]; }
  [[nodiscard]] const int32_t* lengths() const {
    return lengths_.empty() ? nullptr : lengths_.data();
  }
  [[nodiscard]] bool has(const std::string& name) const { return columns_.contains(name); }

  // From now on, cuts that tensor's second dimension to each batch's longest sample.
  void trim(const std::string& name);

  void load(const BatchRequest& request) const;

 private:
  Table(std::filesystem::path path, std::map<std::string, Column> columns);

  std::filesystem::path path_;
  std::map<std::string, Column> columns_;  // never empty
  std::vector<int32_t> lengths_;
};

}  // namespace dshost::tensors
