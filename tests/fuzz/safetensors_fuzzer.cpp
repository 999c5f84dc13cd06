#include "core/store/tensor_set.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace dshost::fuzz {
namespace {

void read_pieces(std::span<const std::byte> input) {
  store::TensorSet set;
  try {
    set = store::TensorSet({as_file(input)});
  } catch (const std::runtime_error&) {
    return;
  }
  for (const auto& [name, info] : set.tensors()) {
    const int64_t size =
        safetensors::count_elements(info.shape) * safetensors::dtype_size(info.dtype);
    require(size <= std::ssize(input));
    std::vector<std::byte> whole(size);
    set.read(name, 0, whole);
  }
}

void read_file(std::span<const std::byte> input) {
  safetensors::Contents contents;
  try {
    contents = safetensors::parse(input);
  } catch (const safetensors::FormatError&) {
    return;
  }
  for (const auto& [name, tensor] : contents.tensors) check_tensor(tensor, input);
  read_pieces(input);
}

// A mutation seldom leaves a header's size and the data's right, so the input is also tried as a
// bare header, with both supplied.
std::vector<std::byte> around_header(std::span<const std::byte> header) {
  constexpr size_t kDataBytes = 16;
  const uint64_t size = header.size();
  std::vector<std::byte> file(sizeof size + size + kDataBytes);
  std::memcpy(file.data(), &size, sizeof size);
  std::ranges::copy(header, file.begin() + sizeof size);
  return file;
}

}  // namespace
}  // namespace dshost::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto input = std::as_bytes(std::span(data, size));
  dshost::fuzz::read_file(input);
  dshost::fuzz::read_file(dshost::fuzz::around_header(input));
  return 0;
}
