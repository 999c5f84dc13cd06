#include "table.hpp"

#include <algorithm>
#include <dshost/sdk/safetensors.hpp>
#include <utility>

#include "npy.hpp"

namespace dshost::tensors {
namespace {

namespace fs = std::filesystem;
using Columns = std::map<std::string, Column>;

constexpr const char* kLengthsName = "lengths";

std::string describe(const std::string& name, const Column& column) {
  return "tensor '" + name + "' (" + column.dtype + " " + safetensors::shape_text(column.shape) +
         ") in " + column.file.path().string();
}

Columns read_safetensors(const fs::path& path) {
  const safetensors::File file(path);
  Columns columns;
  for (const auto& [name, tensor] : file.tensors()) {
    columns.emplace(name, Column{file.mapping(), tensor.dtype, tensor.shape, tensor.data});
  }
  if (columns.empty()) throw std::runtime_error(path.string() + " holds no tensors");
  return columns;
}

Columns read_npy_folder(const fs::path& folder) {
  Columns columns;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().stem().string();
    if (entry.path().extension() != ".npy" || name.starts_with('.')) continue;
    const MappedFile file(entry.path());
    try {
      const safetensors::Tensor tensor = parse_npy(file.bytes());
      columns.emplace(name, Column{file, tensor.dtype, tensor.shape, tensor.data});
    } catch (const safetensors::FormatError& error) {
      throw std::runtime_error("cannot use " + entry.path().string() + ": " + error.what());
    }
  }
  return columns;
}

void check_rows(const Columns& columns) {
  const auto& [first_name, first] = *columns.begin();
  for (const auto& [name, column] : columns) {
    if (column.shape.empty() || column.shape[0] == 0) {
      throw std::runtime_error(describe(name, column) +
                               " has no samples: its first dimension must count them");
    }
    if (column.shape[0] != first.shape[0]) {
      throw std::runtime_error(describe(first_name, first) + " and " + describe(name, column) +
                               " differ in their first dimension, which must count the samples");
    }
  }
}

template <class T>
std::vector<int32_t> convert_lengths(const std::string& name, const Column& column) {
  std::vector<int32_t> lengths(column.shape[0]);
  for (size_t sample = 0; sample < lengths.size(); ++sample) {
    T length;
    std::memcpy(&length, &column.data[sample * sizeof length], sizeof length);
    if (std::cmp_less(length, 0) || std::cmp_greater(length, INT32_MAX)) {
      throw std::runtime_error(describe(name, column) + " gives sample " + std::to_string(sample) +
                               " the length " + std::to_string(length) + ", outside 0 to 2^31 - 1");
    }
    lengths[sample] = static_cast<int32_t>(static_cast<std::make_unsigned_t<T>>(length));
  }
  return lengths;
}

std::vector<int32_t> read_lengths(const std::string& name, const Column& column) {
  static const std::map<std::string, decltype(&convert_lengths<int8_t>)> kConverters{
      {"I8", convert_lengths<int8_t>},    {"I16", convert_lengths<int16_t>},
      {"I32", convert_lengths<int32_t>},  {"I64", convert_lengths<int64_t>},
      {"U8", convert_lengths<uint8_t>},   {"U16", convert_lengths<uint16_t>},
      {"U32", convert_lengths<uint32_t>}, {"U64", convert_lengths<uint64_t>}};
  const auto found = kConverters.find(column.dtype);
  if (found == kConverters.end() || column.shape.size() != 1) {
    throw std::runtime_error(describe(name, column) + " must hold one integer a sample");
  }
  return found->second(name, column);
}

void cut_to(std::vector<int32_t> lengths, const std::string& name, Column& column) {
  const auto longest = std::ranges::max_element(lengths);
  if (*longest > column.shape[1]) {
    throw std::runtime_error(describe(name, column) + " is too narrow for sample " +
                             std::to_string(longest - lengths.begin()) + ", whose length is " +
                             std::to_string(*longest));
  }
  column.lengths = std::move(lengths);
}

int32_t longest_of(const std::vector<int32_t>& lengths, std::span<const int64_t> keys) {
  int32_t longest = 0;
  for (const int64_t key : keys) longest = std::max(longest, lengths[key]);
  return longest;
}

}  // namespace

std::optional<Table> Table::open(const fs::path& directory, const std::string& split) {
  const fs::path file = directory / (split + ".safetensors");
  const fs::path folder = directory / split;
  // A dangling link counts as present, so that it is reported and not taken for a missing split.
  const bool has_file = fs::exists(fs::symlink_status(file));
  if (!fs::exists(fs::symlink_status(folder))) {
    return has_file ? std::optional(Table(file, read_safetensors(file))) : std::nullopt;
  }
  Columns arrays = read_npy_folder(folder);
  if (has_file && !arrays.empty()) {
    throw UsageError("both " + file.string() + " and " + folder.string() +
                     " hold the split: remove one of them");
  }
  if (has_file) return Table(file, read_safetensors(file));
  if (arrays.empty()) throw std::runtime_error(folder.string() + " holds no .npy files");
  return Table(folder, std::move(arrays));
}

Table::Table(fs::path path, Columns columns)
    : path_(std::move(path)), columns_(std::move(columns)) {
  check_rows(columns_);
  if (has(kLengthsName)) lengths_ = read_lengths(kLengthsName, columns_.at(kLengthsName));
  for (auto& [name, column] : columns_) {
    const auto own = columns_.find(name + "." + kLengthsName);
    if (own == columns_.end()) continue;
    if (column.shape.size() < 2) {
      throw std::runtime_error(describe(name, column) + " has no second dimension for '" +
                               own->first + "' to cut");
    }
    cut_to(read_lengths(own->first, own->second), name, column);
  }
}

void Table::trim(const std::string& name) {
  for (const std::string& needed : {name, std::string(kLengthsName)}) {
    if (has(needed)) continue;
    throw UsageError("--tensors.trim needs a tensor '" + needed + "', and " + path_.string() +
                     " has none");
  }
  Column& column = columns_.at(name);
  if (column.shape.size() < 2) {
    throw UsageError(describe(name, column) + " has no second dimension for --tensors.trim to cut");
  }
  cut_to(lengths_, name, column);
}

void Table::load(const BatchRequest& request) const {
  for (const int64_t key : request.keys()) {
    if (key < 0 || key >= samples()) {
      throw std::out_of_range(path_.string() + " has no sample " + std::to_string(key));
    }
  }
  for (const auto& [name, column] : columns_) {
    std::vector<int64_t> shape = column.shape;
    shape[0] = request.size();
    if (!column.lengths.empty()) shape[1] = longest_of(column.lengths, request.keys());
    const int64_t stride = std::ssize(column.data) / samples();
    const int64_t row_bytes = safetensors::count_elements(std::span(shape).subspan(1)) *
                              safetensors::dtype_size(column.dtype);
    auto* target =
        static_cast<std::byte*>(request.allocate(name.c_str(), column.dtype.c_str(), shape));
    for (const int64_t key : request.keys()) {
      target = std::copy_n(column.data.data() + key * stride, row_bytes, target);
    }
  }
}

}  // namespace dshost::tensors
