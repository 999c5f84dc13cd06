#include "core/store/pack.hpp"

#include <dshost/sdk/host.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <dshost/sdk/safetensors.hpp>

#include "core/store/durable_file.hpp"
#include "core/store/layout.hpp"

namespace dshost::store {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using safetensors::FormatError;

constexpr size_t kMaxPackBytes = size_t{16} << 20U;
constexpr const char* kCopyAgain = "; copy the folder again, or pack the run again";

json describe_file(const fs::path& path) {
  return {{"size", fs::file_size(path)}, {"xxh3", checksum_file(path)}};
}

void require(bool holds, const std::string& key) {
  if (!holds) throw FormatError("'" + key + "' is missing or wrong");
}

void check_keys(json& pack) {
  for (const char* key : {"model", "settings", "data", "paths", "metrics", "origin", "files"}) {
    require(pack[key].is_object(), key);
  }
  for (const char* key : {"step", "epoch"}) require(pack[key].is_number_unsigned(), key);
  require(pack["plugins"].is_array(), "plugins");
  require(pack["files"].contains(kModelFile), "files");
  for (const auto& [name, file] : pack["files"].items()) require(stays_inside(name), "files");
  const auto is_inside = [](const json& name) {
    return name.is_string() && stays_inside(name.get<std::string>());
  };
  const auto is_listed = [&](const json& name) {
    return name.is_string() && pack["files"].contains(name.get<std::string>());
  };
  require(is_listed(pack["model"]["file"]), "model.file");
  require(std::ranges::all_of(pack["paths"], is_inside), "paths");
  json& data = pack["data_plugin"];
  require(data.is_null() || (data.is_object() && data["name"].is_string() &&
                             (data["file"].is_null() || is_listed(data["file"]))),
          "data_plugin");
}

}  // namespace

bool is_pack(const fs::path& folder) {
  std::error_code absent;
  return fs::is_regular_file(folder / kPackFile, absent);
}

json read_pack(const fs::path& folder) {
  const fs::path path = folder / kPackFile;
  try {
    const MappedFile file(path);
    if (file.text().size() > kMaxPackBytes) throw FormatError("it is over the limit of 16 MiB");
    json pack = safetensors::parse_json(file.text(), 16);
    require(pack.is_object() && pack["format"].is_number_unsigned(), "format");
    if (pack["format"] > kPackFormat) {
      throw UsageError(folder.string() + " was packed by a later dshost, in format " +
                       pack["format"].dump() + "; upgrade dshost");
    }
    check_keys(pack);
    return pack;
  } catch (const FormatError& error) {
    throw std::runtime_error(path.string() + " is damaged: " + error.what() + kCopyAgain);
  }
}

void verify_pack(const fs::path& folder, const json& pack) {
  for (const auto& [name, listed] : pack.at("files").items()) {
    const fs::path path = folder / name;
    if (!fs::is_regular_file(path)) {
      throw std::runtime_error(path.string() + " is missing" + kCopyAgain);
    }
    if (describe_file(path) == listed) continue;
    throw std::runtime_error(path.string() + " is not the file that was packed" + kCopyAgain);
  }
}

json list_pack_files(const fs::path& folder) {
  json files = json::object();
  for (const fs::path& path : fs::recursive_directory_iterator(folder)) {
    if (fs::is_regular_file(path)) files[path.lexically_relative(folder)] = describe_file(path);
  }
  return files;
}

}  // namespace dshost::store
