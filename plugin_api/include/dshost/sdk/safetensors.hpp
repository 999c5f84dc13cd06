// A strict reader of safetensors files, on a memory map. Needs nlohmann_json, but no LibTorch.
//
//   const dshost::safetensors::File file("train.safetensors");
//   for (const auto& [name, tensor] : file.tensors()) use(tensor.dtype, tensor.shape, tensor.data);
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <dshost/sdk/mapped_file.hpp>
#include <map>
#include <nlohmann/json.hpp>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace dshost::safetensors {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

inline constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // as in the reference implementation
inline constexpr size_t kMaxDimensions = 64;
inline constexpr int64_t kMaxElements = int64_t{1} << 56;

// What is wrong with some bytes. Whoever knows the file's name adds it.
class FormatError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Tensor {
  std::string dtype;  // "F32", "I64", ...
  std::vector<int64_t> shape;
  std::span<const std::byte> data;  // row-major, and not necessarily aligned
};

struct Contents {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;
};

// Bytes an element. Throws FormatError for an unknown type.
inline int64_t dtype_size(std::string_view dtype) {
  static constexpr auto kSizes =
      std::to_array<std::pair<std::string_view, int64_t>>({{"F32", 4},
                                                           {"I32", 4},
                                                           {"U32", 4},
                                                           {"F64", 8},
                                                           {"I64", 8},
                                                           {"U64", 8},
                                                           {"C64", 8},
                                                           {"F16", 2},
                                                           {"BF16", 2},
                                                           {"I16", 2},
                                                           {"U16", 2},
                                                           {"I8", 1},
                                                           {"U8", 1},
                                                           {"BOOL", 1},
                                                           {"F8_E4M3", 1},
                                                           {"F8_E5M2", 1},
                                                           {"F8_E8M0", 1},
                                                           {"F8_E4M3FNUZ", 1},
                                                           {"F8_E5M2FNUZ", 1}});
  for (const auto& [name, size] : kSizes) {
    if (name == dtype) return size;
  }
  throw FormatError("the type '" + std::string(dtype.substr(0, 32)) + "' is not supported");
}

// Throws FormatError for a shape past the limits. Within them no size in bytes overflows, nor does
// any product of some of the dimensions.
inline int64_t count_elements(std::span<const int64_t> shape) {
  if (shape.size() > kMaxDimensions) throw FormatError("its shape has more than 64 dimensions");
  int64_t product = 1;
  bool empty = false;
  for (const int64_t extent : shape) {
    if (extent < 0) throw FormatError("its shape has a negative dimension");
    if (extent > kMaxElements / product) throw FormatError("its shape has over 2^56 elements");
    empty = empty || extent == 0;
    product *= std::max<int64_t>(extent, 1);
  }
  return empty ? 0 : product;
}

// As in "[3, 4]".
inline std::string shape_text(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t extent : shape) text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + text + "]";
}

// Parses JSON from a file. Nesting is measured first, so that too much of it costs no memory.
inline nlohmann::json parse_json(std::string_view text, int max_depth) {
  int64_t depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    // The parser would take it for the end, and ignore what follows.
    if (letter == '\0') throw FormatError("its JSON holds a zero byte");
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      if (letter == '\\') ++i;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > max_depth) {
      throw FormatError("its JSON is nested more than " + std::to_string(max_depth) + " deep");
    }
  }
  auto value = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (value.is_discarded()) throw FormatError("its JSON is malformed or cut short");
  return value;
}

// A JSON list of sizes, such as a shape. `what` names it in the error.
inline std::vector<int64_t> parse_sizes(const nlohmann::json& list, const std::string& what) {
  const auto is_size = [](const nlohmann::json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX;
  };
  if (!list.is_array() || !std::ranges::all_of(list, is_size)) {
    throw FormatError("its " + what + " must be a list of whole numbers");
  }
  return list.get<std::vector<int64_t>>();
}

namespace detail {

inline Tensor parse_tensor(const nlohmann::json& entry, std::span<const std::byte> data) {
  if (!entry.contains("dtype") || !entry.contains("shape") || !entry.contains("data_offsets") ||
      !entry["dtype"].is_string()) {
    throw FormatError("it needs a dtype, a shape and data_offsets");
  }
  Tensor tensor{entry["dtype"].get<std::string>(), parse_sizes(entry["shape"], "shape")};
  const int64_t size = count_elements(tensor.shape) * dtype_size(tensor.dtype);
  const auto offsets = parse_sizes(entry["data_offsets"], "data_offsets");
  if (offsets.size() != 2 || offsets[1] - offsets[0] != size) {
    throw FormatError("its data_offsets do not span the " + std::to_string(size) + " bytes of " +
                      tensor.dtype + " " + shape_text(tensor.shape));
  }
  if (offsets[1] > std::ssize(data)) {
    throw FormatError("it ends " + std::to_string(offsets[1] - std::ssize(data)) +
                      " bytes past the end of the file, which must be truncated");
  }
  tensor.data = data.subspan(offsets[0], size);
  return tensor;
}

inline std::map<std::string, std::string> parse_metadata(const nlohmann::json& entry) {
  if (entry.is_null()) return {};
  if (!entry.is_object() || !std::ranges::all_of(entry, &nlohmann::json::is_string)) {
    throw FormatError("its __metadata__ must map names to strings");
  }
  return entry.get<std::map<std::string, std::string>>();
}

// Every byte belongs to exactly one tensor, so a file cannot also be something else.
inline void check_coverage(const Contents& contents, std::span<const std::byte> data) {
  std::vector<std::pair<const std::byte*, size_t>> extents;
  extents.reserve(contents.tensors.size());
  for (const auto& [name, tensor] : contents.tensors) {
    extents.emplace_back(tensor.data.data(), tensor.data.size());
  }
  std::ranges::sort(extents);
  size_t covered = 0;
  for (const auto& [start, size] : extents) {
    if (start != data.data() + covered) throw FormatError("its tensors overlap or leave a gap");
    covered += size;
  }
  if (covered != data.size()) {
    throw FormatError("it has " + std::to_string(data.size() - covered) +
                      " bytes after its last tensor");
  }
}

}  // namespace detail

// The tensors point into `bytes`. Throws FormatError.
inline Contents parse(std::span<const std::byte> bytes) {
  uint64_t header_size = 0;
  if (bytes.empty()) throw FormatError("it is empty");
  if (bytes.size() < sizeof header_size) throw FormatError("it is truncated within its header");
  std::memcpy(&header_size, bytes.data(), sizeof header_size);
  bytes = bytes.subspan(sizeof header_size);
  if (header_size > kMaxHeaderBytes) {
    throw FormatError("it is in another format, or its header is over the limit of 100 MB");
  }
  if (header_size > bytes.size()) throw FormatError("it is truncated within its header");

  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), header_size);
  if (!text.starts_with('{')) throw FormatError("its header is not a JSON object");
  const nlohmann::json header = parse_json(text, 3);
  const auto data = bytes.subspan(header_size);

  Contents contents;
  for (const auto& [name, entry] : header.get_ref<const nlohmann::json::object_t&>()) {
    if (name == "__metadata__") {
      contents.metadata = detail::parse_metadata(entry);
      continue;
    }
    try {
      contents.tensors.emplace(name, detail::parse_tensor(entry, data));
    } catch (const FormatError& error) {
      throw FormatError("tensor '" + name.substr(0, 200) + "': " + error.what());
    }
  }
  detail::check_coverage(contents, data);
  return contents;
}

// Its tensors' data lasts as long as it, or any copy of it or of its mapping, does.
class File {
 public:
  // Throws, naming the file and the cause.
  explicit File(const std::filesystem::path& path) : mapping_(path) {
    try {
      contents_ = parse(mapping_.bytes());
    } catch (const FormatError& error) {
      throw std::runtime_error(path.string() + " is not a valid safetensors file: " + error.what());
    }
  }

  [[nodiscard]] const MappedFile& mapping() const { return mapping_; }
  [[nodiscard]] const std::map<std::string, Tensor>& tensors() const { return contents_.tensors; }
  [[nodiscard]] const std::map<std::string, std::string>& metadata() const {
    return contents_.metadata;
  }

 private:
  MappedFile mapping_;
  Contents contents_;
};

}  // namespace dshost::safetensors
