#include "npy.hpp"

#include <algorithm>
#include <charconv>
#include <optional>

namespace dshost::tensors {
namespace {

using safetensors::FormatError;

constexpr std::string_view kMagic = "\x93NUMPY";

struct Header {
  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<std::vector<int64_t>> shape;
};

// Reads the one Python literal that NumPy writes, such as
// {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }
class HeaderReader {
 public:
  explicit HeaderReader(std::string_view text) : rest_(text) {}

  Header read() {
    Header header;
    expect("{");
    read_items("}", [&] { read_entry(header); });
    skip_spaces();
    if (!rest_.empty() || !header.descr || !header.fortran_order || !header.shape) fail();
    return header;
  }

 private:
  [[noreturn]] static void fail() { throw FormatError("its header is malformed"); }

  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(" \n")));
  }

  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail();
  }

  template <class ReadItem>
  void read_items(std::string_view closer, const ReadItem& read_item) {
    while (!accept(closer)) {
      read_item();
      if (!accept(",")) return expect(closer);
    }
  }

  void read_entry(Header& header) {
    const std::string_view key = read_string();
    expect(":");
    if (key == "descr") {
      if (accept("[")) {
        throw FormatError("it holds a structured array: save each field as its own NAME.npy");
      }
      header.descr = read_string();
    } else if (key == "fortran_order") {
      header.fortran_order = accept("True");
      if (!*header.fortran_order) expect("False");
    } else if (key == "shape") {
      expect("(");
      header.shape.emplace();
      read_items(")", [&] { header.shape->push_back(read_integer()); });
    } else {
      fail();
    }
  }

  std::string_view read_string() {
    const bool single = accept("'");
    if (!single) expect("\"");
    const size_t end = rest_.find(single ? '\'' : '"');
    if (end == std::string_view::npos) fail();
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  int64_t read_integer() {
    int64_t value = 0;
    const auto parsed = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (parsed.ec != std::errc{}) fail();
    rest_.remove_prefix(parsed.ptr - rest_.data());
    accept("L");  // Python 2's long
    return value;
  }

  std::string_view rest_;
};

std::string dtype_of(std::string_view descr) {
  static const std::map<std::string_view, const char*> kTypes{
      {"b1", "BOOL"}, {"i1", "I8"},  {"i2", "I16"}, {"i4", "I32"}, {"i8", "I64"}, {"u1", "U8"},
      {"u2", "U16"},  {"u4", "U32"}, {"u8", "U64"}, {"f2", "F16"}, {"f4", "F32"}, {"f8", "F64"}};
  if (descr.starts_with("|O")) {
    throw FormatError(
        "it holds pickled Python objects: save numbers of one type, as frame.to_numpy('float32') "
        "gives; pad samples to one shape, and put their lengths in lengths.npy");
  }
  const bool has_order = descr.find_first_of("<>|=") == 0;
  const auto found = kTypes.find(descr.substr(has_order ? 1 : 0));
  if (found == kTypes.end()) {
    throw FormatError("its type '" + std::string(descr.substr(0, 32)) +
                      "' is not one that a tensor can have: save array.astype('float32') or " +
                      "another type of number");
  }
  return found->second;
}

// Takes the header's text off the front of `bytes`, with all that comes before it.
std::string_view take_header(std::span<const std::byte>& bytes) {
  const auto take = [&](size_t count) {
    if (count > bytes.size()) throw FormatError("it is truncated within its header");
    const std::string_view taken(reinterpret_cast<const char*>(bytes.data()), count);
    bytes = bytes.subspan(count);
    return taken;
  };
  if (bytes.empty()) throw FormatError("it is empty");
  const std::string_view magic = take(std::min(kMagic.size(), bytes.size()));
  if (magic.starts_with("PK")) {
    throw FormatError("it is an .npz archive: unzip it into the split's folder");
  }
  if (!kMagic.starts_with(magic)) {
    throw FormatError("it is not in NumPy's format: write it with numpy.save");
  }
  const std::string_view version = take(2);
  if (version[0] < 1 || version[0] > 3 || version[1] != 0) {
    throw FormatError("its version of the format is not 1.0, 2.0 or 3.0");
  }
  const std::string_view size_bytes = take(version[0] == 1 ? 2 : 4);
  uint32_t size = 0;
  std::memcpy(&size, size_bytes.data(), size_bytes.size());
  if (size > kMaxNpyHeaderBytes) throw FormatError("its header is over the limit of 1 MiB");
  return take(size);
}

}  // namespace

NpyArray parse_npy(std::span<const std::byte> bytes) {
  const Header header = HeaderReader(take_header(bytes)).read();
  const safetensors::Tensor tensor{dtype_of(*header.descr), *header.shape, bytes};
  const int64_t size =
      safetensors::count_elements(tensor.shape) * safetensors::dtype_size(tensor.dtype);
  if (size != std::ssize(bytes)) {
    throw FormatError(std::string(size > std::ssize(bytes) ? "it is truncated" : "it is too long") +
                      ": " + tensor.dtype + " " + safetensors::shape_text(tensor.shape) +
                      " needs " + std::to_string(size) + " bytes of data, and it has " +
                      std::to_string(bytes.size()));
  }
  return {.tensor = tensor,
          .column_major = *header.fortran_order,
          .big_endian = header.descr->starts_with('>')};
}

}  // namespace dshost::tensors
