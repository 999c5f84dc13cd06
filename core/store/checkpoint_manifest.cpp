#include "core/store/checkpoint_manifest.hpp"

#include <dshost/run.h>

#include <array>
#include <dshost/sdk/safetensors.hpp>
#include <utility>

#include "core/store/layout.hpp"

namespace dshost::store {
namespace {

using nlohmann::json;
using safetensors::FormatError;

constexpr std::string_view kSealStart = R"({"checksum": ")";
constexpr std::string_view kSealEnd = "\",\n";
constexpr size_t kSealSize = kSealStart.size() + Checksum::kDigits + kSealEnd.size();

constexpr auto kReasons = std::to_array<std::pair<uint32_t, const char*>>({
    {DSH_REQUEST_SAVE, "periodic"},
    {DSH_REQUEST_SAVE_BEST, "best"},
    {DSH_REQUEST_SAVE_FINAL, "final"},
    {DSH_REQUEST_SUSPEND, "suspend"},
    {DSH_REQUEST_FINISH, "finish"},
    {DSH_REQUEST_END_EPOCH, "end-epoch"},
    {DSH_REQUEST_VALIDATE, "validate"},
    {DSH_REQUEST_WEIGHTS_ONLY, "weights-only"},
});

const json& member(const json& object, const std::string& key) {
  if (!object.contains(key)) throw FormatError("it lacks '" + key + "'");
  return object[key];
}

const json& member(const json& object, const std::string& key, json::value_t type) {
  const json& value = member(object, key);
  if (value.type() != type) throw FormatError("its '" + key + "' has the wrong type");
  return value;
}

int64_t count_member(const json& object, const std::string& key, uint64_t most = INT64_MAX) {
  const auto value = member(object, key, json::value_t::number_unsigned).get<uint64_t>();
  if (value > most) throw FormatError("its '" + key + "' is out of range");
  return static_cast<int64_t>(value);
}

std::string text_member(const json& object, const std::string& key) {
  return member(object, key, json::value_t::string).get<std::string>();
}

json reasons_json(uint32_t reasons) {
  json words = json::array();
  for (const auto& [bit, word] : kReasons) {
    if ((reasons & bit) != 0) words.push_back(word);
  }
  return words;
}

// Unknown words are ignored, so that a new reason needs no new format.
uint32_t parse_reasons(const json& words) {
  uint32_t reasons = 0;
  for (const json& given : words) {
    for (const auto& [bit, word] : kReasons) {
      if (given == word) reasons |= bit;
    }
  }
  return reasons;
}

json files_json(const std::vector<FileReceipt>& files) {
  json entries = json::object();
  for (const FileReceipt& file : files) {
    if (entries.contains(file.name)) throw FormatError("two ranks wrote " + file.name);
    entries[file.name] = {{"size", file.size}, {"xxh3", file.checksum}};
  }
  return entries;
}

std::vector<FileReceipt> parse_files(const json& entries) {
  std::vector<FileReceipt> files;
  for (const auto& [name, entry] : entries.get_ref<const json::object_t&>()) {
    if (!stays_inside(name)) throw FormatError("it names '" + name + "', outside the checkpoint");
    files.push_back(
        {name, static_cast<uint64_t>(count_member(entry, "size")), text_member(entry, "xxh3")});
  }
  return files;
}

}  // namespace

json manifest_json(const Manifest& manifest) {
  const CheckpointInfo& info = manifest.info;
  json object = json::object();
  object["format"] = kFormat;
  object["run_id"] = info.run_id;
  object["step"] = info.step;
  object["epoch"] = info.epoch;
  object["world_size"] = info.world_size;
  object["reasons"] = reasons_json(info.reasons);
  object["metrics"] = info.metrics;
  object["settings"] = info.settings;
  object["loop"] = info.loop;
  object["files"] = files_json(manifest.files);
  return object;
}

std::string seal_manifest(std::string_view rest) {
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(rest)));
  return std::string(kSealStart).append(checksum.hex()).append(kSealEnd).append(rest);
}

std::string format_manifest(const Manifest& manifest) {
  // A path that is not UTF-8 among the settings is no reason to lose a checkpoint.
  const std::string text =
      manifest_json(manifest).dump(2, ' ', false, json::error_handler_t::replace) + "\n";
  return seal_manifest(std::string_view(text).substr(text.find('\n') + 1));
}

Manifest parse_manifest(std::string_view text) {
  if (text.empty()) throw FormatError("it is empty");
  if (text.size() > kMaxManifestBytes) throw FormatError("it is over the limit of 64 MiB");
  const json object = safetensors::parse_json(text, kMaxManifestDepth);

  // Before the checksum, which a later format may compute in another way.
  const int64_t format = count_member(object, "format");
  if (format > kFormat) {
    throw NewerFormatError("it is in format " + std::to_string(format) +
                           ", and this dshost reads format " + std::to_string(kFormat) +
                           ": use a newer dshost, or move the checkpoint away");
  }
  if (text.size() < kSealSize || seal_manifest(text.substr(kSealSize)) != text) {
    throw FormatError("it does not match its checksum");
  }
  if (format != kFormat) throw FormatError("its 'format' is out of range");

  Manifest manifest;
  CheckpointInfo& info = manifest.info;
  info.run_id = text_member(object, "run_id");
  info.step = count_member(object, "step");
  info.epoch = count_member(object, "epoch");
  info.world_size = static_cast<int32_t>(count_member(object, "world_size", INT32_MAX));
  info.reasons = parse_reasons(member(object, "reasons", json::value_t::array));
  info.metrics = member(object, "metrics");
  info.settings = member(object, "settings");
  info.loop = member(object, "loop");
  manifest.files = parse_files(member(object, "files", json::value_t::object));
  return manifest;
}

std::string format_receipt(const std::vector<FileReceipt>& files) {
  try {
    return files_json(files).dump();
  } catch (const json::type_error&) {
    throw std::runtime_error("the name of a file attached to the checkpoint is not UTF-8");
  }
}

std::vector<FileReceipt> parse_receipt(std::string_view text) {
  return parse_files(safetensors::parse_json(text, 2));
}

}  // namespace dshost::store
