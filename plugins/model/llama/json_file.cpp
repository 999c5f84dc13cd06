#include "json_file.hpp"

#include <dshost/sdk/host.hpp>
#include <dshost/sdk/safetensors.hpp>

namespace llama {

json read_object(const std::filesystem::path& path) {
  constexpr int kDeepest = 64;
  try {
    json object = dshost::safetensors::parse_json(dshost::MappedFile(path).text(), kDeepest);
    if (!object.is_object()) throw dshost::safetensors::FormatError("it is not a JSON object");
    return object;
  } catch (const dshost::safetensors::FormatError& error) {
    throw dshost::UsageError("cannot read " + path.string() + ": " + error.what());
  } catch (const std::runtime_error& error) {
    throw dshost::UsageError(error.what());
  }
}

}  // namespace llama
