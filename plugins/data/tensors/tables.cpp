#include "tables.hpp"

#include <algorithm>
#include <set>

namespace dshost::tensors {
namespace {

namespace fs = std::filesystem;

// None if the split has tensors of its own.
std::vector<std::string> find_sources(const fs::path& directory, const std::string& split) {
  const fs::path folder = directory / split;
  if (fs::exists(fs::symlink_status(directory / (split + ".safetensors"))) ||
      !fs::is_directory(folder)) {
    return {};
  }
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (name.string().starts_with('.')) continue;
    if (name.extension() == ".npy") return {};
    if (name.extension() == ".safetensors") {
      names.insert(name.stem());
    } else if (entry.is_directory()) {
      names.insert(name);
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace

std::optional<Tables> Tables::open(const fs::path& directory, const std::string& split) {
  const std::vector<std::string> names = find_sources(directory, split);
  std::vector<Table> tables;
  tables.reserve(names.size());
  for (const std::string& name : names) {
    tables.push_back(Table::open(directory / split, name).value());
  }
  if (names.empty()) {
    std::optional<Table> own = Table::open(directory, split);
    if (!own) return std::nullopt;
    tables.push_back(std::move(*own));
  }
  return Tables(std::move(tables), names);
}

Tables::Tables(std::vector<Table> tables, const std::vector<std::string>& names)
    : tables_(std::move(tables)) {
  for (const Table& table : tables_) first_keys_.push_back(first_keys_.back() + table.samples());
  for (size_t i = 0; i < names.size(); ++i) sources_.emplace_back(names[i], tables_[i].samples());
  if (tables_.size() == 1 || !std::ranges::all_of(tables_, &Table::lengths)) return;
  for (const Table& table : tables_) {
    joined_lengths_.insert(joined_lengths_.end(), table.lengths(),
                           table.lengths() + table.samples());
  }
}

const int32_t* Tables::lengths() const {
  if (tables_.size() == 1) return tables_.front().lengths();
  return joined_lengths_.empty() ? nullptr : joined_lengths_.data();
}

std::vector<double> Tables::weights() const {
  std::vector<double> all;
  for (size_t i = 0; i < tables_.size(); ++i) {
    const std::vector<double> own = tables_[i].weights();
    if (own.empty()) continue;
    all.resize(samples(), 1);
    std::ranges::copy(own, all.begin() + first_keys_[i]);
  }
  return all;
}

std::vector<int32_t> Tables::classes(const std::string& name) const {
  std::vector<int32_t> all;
  for (const Table& table : tables_)
    std::ranges::copy(table.classes(name), std::back_inserter(all));
  return all;
}

// A key out of range goes to the nearest table, which refuses it.
size_t Tables::table_of(int64_t key) const {
  const auto later_ones = std::span(first_keys_).subspan(1, tables_.size() - 1);
  return std::ranges::upper_bound(later_ones, key) - later_ones.begin();
}

std::string Tables::name_of(int64_t key) const {
  const size_t table = table_of(key);
  return tables_[table].name_of(key - first_keys_[table]);
}

void Tables::load(const BatchRequest& request) const {
  std::vector<Table::Row> rows;
  rows.reserve(request.size());
  for (const int64_t key : request.keys()) {
    const size_t table = table_of(key);
    rows.push_back(
        tables_[table].row_of(key - first_keys_[table], request.seed_at(std::ssize(rows))));
  }
  Table::load(rows, request);
}

}  // namespace dshost::tensors
