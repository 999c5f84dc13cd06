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

int32_t longest_of(const std::vector<int32_t>& lengths, std::span<const int64_t> rows) {
  int32_t longest = 0;
  for (const int64_t row : rows) longest = std::max(longest, lengths[row]);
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
  if (has(kDrawsName)) {
    draws_up_to_ = sum_draws(columns_.at(kDrawsName));
    columns_.erase(kDrawsName);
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

int64_t Table::row_of(int64_t key, const BatchRequest& request) const {
  if (key < 0 || key >= samples()) {
    throw std::out_of_range(path_.string() + " has no sample " + std::to_string(key));
  }
  if (draws_up_to_.empty()) return key;
  // In (0, 1], so that a row that is never to be drawn is not found at either end.
  const double share = static_cast<double>((request.seed_of(key) >> 11) + 1) * 0x1p-53;
  return std::ranges::lower_bound(draws_up_to_, share * draws_up_to_.back()) - draws_up_to_.begin();
}

void Table::load(const BatchRequest& request) const {
  std::vector<int64_t> rows;
  rows.reserve(request.size());
  for (const int64_t key : request.keys()) rows.push_back(row_of(key, request));
  for (const auto& [name, column] : columns_) {
    std::vector<int64_t> shape = column.shape;
    shape[0] = request.size();
    if (!column.lengths.empty()) shape[1] = longest_of(column.lengths, rows);
    auto* target =
        static_cast<std::byte*>(request.allocate(name.c_str(), column.dtype.c_str(), shape));
    for (const int64_t row : rows)
      target = copy_row(column, row, std::span(shape).subspan(1), target);
  }
}

}  // namespace dshost::tensors
