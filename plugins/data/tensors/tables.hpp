// One split: a single table, or one for each of its named sources, whose keys follow each other.
#pragma once

#include "table.hpp"

namespace dshost::tensors {

class Tables {
 public:
  // The split's own table, or else DIRECTORY/SPLIT/NAME.safetensors and DIRECTORY/SPLIT/NAME/*.npy
  // in the order of their names. Nothing if the split does not exist.
  static std::optional<Tables> open(const std::filesystem::path& directory,
                                    const std::string& split);

  [[nodiscard]] std::span<Table> all() { return tables_; }
  [[nodiscard]] int64_t samples() const { return first_keys_.back(); }
  [[nodiscard]] const std::vector<NamedSource>& sources() const { return sources_; }

  // Null unless every table has them.
  [[nodiscard]] const int32_t* lengths() const;
  // Empty if no table has any. Else the samples of a table without them have the weight 1.
  [[nodiscard]] std::vector<double> weights() const;
  [[nodiscard]] std::vector<int32_t> classes(const std::string& name) const;
  [[nodiscard]] std::string name_of(int64_t key) const;

  void load(const BatchRequest& request) const;

 private:
  Tables(std::vector<Table> tables, const std::vector<std::string>& names);

  [[nodiscard]] size_t table_of(int64_t key) const;

  std::vector<Table> tables_;
  std::vector<int64_t> first_keys_{0};  // of each table, and the number of all samples
  std::vector<NamedSource> sources_;
  std::vector<int32_t> joined_lengths_;
};

}  // namespace dshost::tensors
