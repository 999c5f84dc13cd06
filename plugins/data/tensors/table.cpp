#include "table.hpp"

#include <algorithm>
#include <cmath>
#include <dshost/sdk/safetensors.hpp>
#include <utility>

#include "npy.hpp"

namespace dshost::tensors {
namespace {

namespace fs = std::filesystem;
using Columns = std::map<std::string, Column>;

constexpr const char* kLengthsName = "lengths";
constexpr const char* kDrawsName = "sampler.draws";
constexpr const char* kWeightsName = "sampler.weights";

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
      const auto [tensor, column_major, big_endian] = parse_npy(file.bytes());
      columns.emplace(
          name, Column{file, tensor.dtype, tensor.shape, tensor.data, column_major, big_endian});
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

// Writes the part of an array that has `shape`, in row-major order. In the source, the elements of
// its first dimension are `stride` bytes apart, and the whole array has the shape `whole`.
std::byte* gather(const std::byte* source, int64_t stride, std::span<const int64_t> whole,
                  std::span<const int64_t> shape, int64_t element_bytes, std::byte* target) {
  if (shape.empty()) return std::copy_n(source, element_bytes, target);
  for (int64_t i = 0; i < shape.front(); ++i) {
    target = gather(source + i * stride, stride * whole.front(), whole.subspan(1), shape.subspan(1),
                    element_bytes, target);
  }
  return target;
}

// Writes a row, cut to `row_shape`, as a tensor holds it. Returns the end of what it wrote.
std::byte* copy_row(const Column& column, int64_t row, std::span<const int64_t> row_shape,
                    std::byte* target) {
  const int64_t element_bytes = safetensors::dtype_size(column.dtype);
  const int64_t rows = column.shape[0];
  std::byte* const end =
      column.column_major
          ? gather(column.data.data() + row * element_bytes, rows * element_bytes,
                   std::span(column.shape).subspan(1), row_shape, element_bytes, target)
          : std::copy_n(column.data.data() + row * (std::ssize(column.data) / rows),
                        safetensors::count_elements(row_shape) * element_bytes, target);
  if (column.big_endian) {
    for (; target != end; target += element_bytes) std::reverse(target, target + element_bytes);
  }
  return end;
}

// Of a tensor with one dimension, whose type is T.
template <class T>
T number_at(const Column& column, size_t row) {
  T number;
  copy_row(column, static_cast<int64_t>(row), {}, reinterpret_cast<std::byte*>(&number));
  return number;
}

template <class T>
std::vector<int32_t> convert_lengths(const std::string& name, const Column& column) {
  std::vector<int32_t> lengths(column.shape[0]);
  for (size_t sample = 0; sample < lengths.size(); ++sample) {
    const T length = number_at<T>(column, sample);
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
    throw std::runtime_error(describe(name, column) + " must hold one integer per sample");
  }
  return found->second(name, column);
}

template <class T>
std::vector<double> convert_numbers(const Column& column) {
  std::vector<double> numbers(column.shape[0]);
  for (size_t row = 0; row < numbers.size(); ++row) {
    numbers[row] = static_cast<double>(number_at<T>(column, row));
  }
  return numbers;
}

std::vector<double> read_numbers(const std::string& name, const Column& column) {
  static const std::map<std::string, decltype(&convert_numbers<int8_t>)> kConverters{
      {"I8", convert_numbers<int8_t>},    {"I16", convert_numbers<int16_t>},
      {"I32", convert_numbers<int32_t>},  {"I64", convert_numbers<int64_t>},
      {"U8", convert_numbers<uint8_t>},   {"U16", convert_numbers<uint16_t>},
      {"U32", convert_numbers<uint32_t>}, {"U64", convert_numbers<uint64_t>},
      {"F32", convert_numbers<float>},    {"F64", convert_numbers<double>},
      {"BOOL", convert_numbers<uint8_t>}};
  const auto found = kConverters.find(column.dtype);
  if (found == kConverters.end() || safetensors::count_elements(column.shape) != column.shape[0]) {
    throw std::runtime_error(describe(name, column) +
                             " must hold one integer, float32 or float64 per sample");
  }
  return found->second(column);
}

std::vector<double> sum_draws(const Column& column) {
  const auto refuse = [&] {
    throw std::runtime_error(
        describe(kDrawsName, column) +
        " must hold one float64 a sample, not negative, that says how often an "
        "epoch draws it; their sum must be from 1 to 2^53");
  };
  if (column.dtype != "F64" || column.shape.size() != 1) refuse();
  std::vector<double> sums(column.shape[0]);
  double sum = 0;
  for (size_t row = 0; row < sums.size(); ++row) {
    const auto draws = number_at<double>(column, row);
    if (draws < 0) refuse();
    sums[row] = sum += draws;
  }
  if (std::isnan(sum) || sum < 0.5 || sum > 0x1p53) refuse();
  return sums;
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
  if (has(kDrawsName)) {
    draws_up_to_ = sum_draws(columns_.at(kDrawsName));
    columns_.erase(kDrawsName);
  }
  if (auto weights = columns_.extract(kWeightsName)) weights_ = std::move(weights.mapped());
  if (weights_ && !draws_up_to_.empty()) {
    throw std::runtime_error(path_.string() + " holds both " + kDrawsName + " and " + kWeightsName +
                             ": remove one of them");
  }
  if (weights_ && columns_.empty()) {
    throw std::runtime_error(path_.string() + " holds no tensors but " + kWeightsName);
  }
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

int64_t Table::samples() const {
  return draws_up_to_.empty() ? columns_.begin()->second.shape[0]
                              : std::llround(draws_up_to_.back());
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

std::vector<double> Table::weights() const {
  return weights_ ? read_numbers(kWeightsName, *weights_) : std::vector<double>();
}

std::vector<int32_t> Table::classes(const std::string& name) const {
  if (!has(name)) {
    throw UsageError("--tensors.classes needs a tensor '" + name + "', and " + path_.string() +
                     " has none");
  }
  if (!draws_up_to_.empty()) {
    throw UsageError("--tensors.classes cannot be combined with the tensor " +
                     std::string(kDrawsName) + " in " + path_.string() + ": use " + kWeightsName);
  }
  std::vector<int32_t> classes;
  for (const double label : read_numbers(name, columns_.at(name))) {
    if (label != std::floor(label) || std::abs(label) > INT32_MAX) {
      throw UsageError(describe(name, columns_.at(name)) + " gives sample " +
                       std::to_string(classes.size()) + " the class " + std::to_string(label) +
                       ", but --tensors.classes needs whole numbers of at most 32 bits");
    }
    classes.push_back(static_cast<int32_t>(label));
  }
  return classes;
}

std::string Table::name_of(int64_t sample) const {
  return draws_up_to_.empty() ? path_.string() + ", row " + std::to_string(sample) : "";
}

void Table::require_layout_of(const Table& other) const {
  const std::string reason = ", but samples of both must fit into one batch";
  for (const auto& [mine, theirs] : {std::pair(this, &other), std::pair(&other, this)}) {
    for (const auto& [name, column] : mine->columns_) {
      if (!theirs->has(name)) {
        throw std::runtime_error(mine->path_.string() + " has a tensor '" + name + "' and " +
                                 theirs->path_.string() + " has none" + reason);
      }
      const Column& twin = theirs->columns_.at(name);
      if (twin.dtype != column.dtype || !std::ranges::equal(std::span(twin.shape).subspan(1),
                                                            std::span(column.shape).subspan(1))) {
        throw std::runtime_error(describe(name, column) + " and " + describe(name, twin) +
                                 " differ in type or shape" + reason);
      }
    }
  }
}

Table::Row Table::row_of(int64_t sample, uint64_t seed) const {
  if (sample < 0 || sample >= samples()) {
    throw std::out_of_range(path_.string() + " has no sample " + std::to_string(sample));
  }
  if (draws_up_to_.empty()) return {this, sample};
  // In (0, 1], so that a row that is never to be drawn is not found at either end.
  const double share = static_cast<double>((seed >> 11) + 1) * 0x1p-53;
  return {this, std::ranges::lower_bound(draws_up_to_, share * draws_up_to_.back()) -
                    draws_up_to_.begin()};
}

void Table::load(std::span<const Row> rows, const BatchRequest& request) {
  const Table* const first = rows.front().table;
  for (const auto& entry : first->columns_) {
    const auto column_of = [&](const Row& row) -> const Column& {
      return row.table == first ? entry.second : row.table->columns_.at(entry.first);
    };
    std::vector<int64_t> shape = entry.second.shape;
    shape[0] = std::ssize(rows);
    if (!entry.second.lengths.empty()) {
      shape[1] = 0;
      for (const Row& row : rows) {
        shape[1] = std::max<int64_t>(shape[1], column_of(row).lengths[row.index]);
      }
    }
    auto* target = static_cast<std::byte*>(
        request.allocate(entry.first.c_str(), entry.second.dtype.c_str(), shape));
    for (const Row& row : rows) {
      target = copy_row(column_of(row), row.index, std::span(shape).subspan(1), target);
    }
  }
}

}  // namespace dshost::tensors
