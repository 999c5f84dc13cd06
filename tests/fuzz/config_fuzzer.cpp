#include <set>

#include "host/base/error.hpp"
#include "host/config/config_file.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace dshost::fuzz {
namespace {

using host::OptionType;

// What is accepted must survive config.json, which holds it in dshost's own spelling.
void read_as(OptionType type, const host::Layer& layer, const host::Assignment& given) {
  const host::Option option{.type = type};
  host::Value value;
  try {
    value = layer.read(option, given);
  } catch (const UsageError& error) {
    require(std::string_view(error.what()).starts_with(layer.origin + ":"));
    return;
  }
  if (host::is_set(value)) require(host::parse_value(option, host::to_text(value)) == value);
}

void read_settings(std::string_view text, const std::string& file) {
  host::Layer layer;
  try {
    layer = host::parse_config(text, file);
  } catch (const UsageError& error) {
    require(std::string_view(error.what()).starts_with(file));
    return;
  }
  std::set<std::string> keys;
  for (const host::Assignment& given : layer.assignments) {
    require(keys.insert(host::canonical(given.key)).second);
    require(layer.place(given.key).starts_with(file + ":"));
    using enum OptionType;
    for (const OptionType type : {kInt, kFloat, kBool, kString, kDuration}) {
      read_as(type, layer, given);
    }
  }
}

}  // namespace
}  // namespace dshost::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  for (const char* file : {"/c.json", "/c.yaml", "/c.csv"}) dshost::fuzz::read_settings(text, file);
  return 0;
}
