#include "core/store/checkpoint_manifest.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace dshost::fuzz {
namespace {

void read_manifest(std::string_view text) {
  store::Manifest manifest;
  try {
    manifest = store::parse_manifest(text);
  } catch (const safetensors::FormatError&) {
    return;
  } catch (const store::NewerFormatError&) {
    return;
  }
  for (const store::FileReceipt& file : manifest.files) {
    const auto path = (std::filesystem::path("/checkpoint") / file.name).lexically_normal();
    require(path.string().starts_with("/checkpoint/"));
  }
  const store::Manifest again = store::parse_manifest(store::format_manifest(manifest));
  require(store::manifest_json(again) == store::manifest_json(manifest));
}

}  // namespace
}  // namespace dshost::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  dshost::fuzz::read_manifest(text);
  // No mutation keeps the checksum right, so the input is also tried with one supplied.
  dshost::fuzz::read_manifest(dshost::store::seal_manifest(text));
  return 0;
}
