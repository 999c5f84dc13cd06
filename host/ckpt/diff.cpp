#include "host/ckpt/diff.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <dshost/sdk/safetensors.hpp>
#include <sstream>

#include "core/store/layout.hpp"
#include "host/base/text.hpp"

namespace dshost::host {
namespace {

using nlohmann::json;
using Subject = std::pair<std::string, std::string>;  // a Difference's kind and name
using Facts = std::map<Subject, std::string>;

// Its 64-bit significand holds any integer, so that neighbouring ones differ.
using Number = long double;
using Decoder = Number (*)(const std::byte*);

template <class T>
T load(const std::byte* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <class T>
Number decode(const std::byte* bytes) {
  return static_cast<Number>(load<T>(bytes));
}

Number decode_bf16(const std::byte* bytes) {
  return std::bit_cast<float>(uint32_t{load<uint16_t>(bytes)} << 16);
}

Number decode_f16(const std::byte* bytes) {
  const auto bits = load<uint16_t>(bytes);
  const int exponent = (bits >> 10) & 0x1f;
  const int fraction = bits & 0x3ff;
  double size = std::ldexp(exponent == 0 ? 2 * fraction : 0x400 + fraction, exponent - 25);
  if (exponent == 0x1f) size = fraction == 0 ? HUGE_VAL : std::nan("");
  return (bits & 0x8000) != 0 ? -size : size;
}

// Null for the 8-bit floats and complex numbers, whose differences are only counted.
Decoder find_decoder(const std::string& dtype) {
  static const std::map<std::string, Decoder> kDecoders{
      {"F64", decode<double>},   {"F32", decode<float>},    {"F16", decode_f16},
      {"BF16", decode_bf16},     {"I64", decode<int64_t>},  {"I32", decode<int32_t>},
      {"I16", decode<int16_t>},  {"I8", decode<int8_t>},    {"U64", decode<uint64_t>},
      {"U32", decode<uint32_t>}, {"U16", decode<uint16_t>}, {"U8", decode<uint8_t>},
      {"BOOL", decode<uint8_t>}};
  const auto found = kDecoders.find(dtype);
  return found == kDecoders.end() ? nullptr : found->second;
}

// Says how two tensors of one type and shape differ. Empty if they are equal bit for bit.
std::string compare_values(const store::TensorSet& first, const store::TensorSet& second,
                           const std::string& name) {
  constexpr int64_t kChunk = int64_t{1} << 16;
  const store::TensorInfo& info = first.tensors().at(name);
  const int64_t total = safetensors::count_elements(info.shape);
  const int64_t width = safetensors::dtype_size(info.dtype);
  const Decoder decoder = find_decoder(info.dtype);

  int64_t differing = 0;
  Number largest = 0;
  std::vector<std::byte> left;
  std::vector<std::byte> right;
  for (int64_t offset = 0; offset < total; offset += kChunk) {
    left.resize(std::min(kChunk, total - offset) * width);
    right.resize(left.size());
    first.read(name, offset, left);
    second.read(name, offset, right);
    if (std::memcmp(left.data(), right.data(), left.size()) == 0) continue;
    for (size_t at = 0; at < left.size(); at += width) {
      if (std::memcmp(&left[at], &right[at], width) == 0) continue;
      ++differing;
      if (decoder == nullptr) continue;
      const Number gap = std::abs(decoder(&left[at]) - decoder(&right[at]));
      if (std::isnan(gap) || gap > largest) largest = gap;
    }
  }
  if (differing == 0) return {};
  std::ostringstream text;
  text << differing << " of " << total << " elements differ";
  if (decoder != nullptr) text << ", largest difference " << largest;
  return text.str();
}

void add_leaves(const Subject& subject, const json& value, Facts& facts) {
  if (!value.is_object()) {
    facts[subject] = value.dump();
    return;
  }
  const auto& [kind, name] = subject;
  for (const auto& [key, member] : value.get_ref<const json::object_t&>()) {
    add_leaves({kind, scoped(name, key)}, member, facts);
  }
}

// What differs even between equal runs: where they are, their timings, and what plugins say does.
bool is_incidental(const Subject& subject) {
  const auto& [kind, name] = subject;
  if (kind == "setting") return name == "run-dir";
  if (kind == "tensor") return name.starts_with("incidental/");
  return kind == "progress" &&
         (name.starts_with("last_metrics") || name.starts_with("step_values"));
}

// Everything but the tensors' values, as text.
Facts gather_facts(const store::Checkpoint& checkpoint) {
  const store::CheckpointInfo& info = checkpoint.info();
  Facts facts{{{"progress", "step"}, std::to_string(info.step)},
              {{"progress", "epoch"}, std::to_string(info.epoch)},
              {{"setting", "ranks"}, std::to_string(info.world_size)}};
  // The rest of the loop's record repeats the settings.
  if (info.loop.contains("state")) add_leaves({"progress", ""}, info.loop["state"], facts);
  add_leaves({"setting", ""}, info.settings, facts);
  for (const store::FileReceipt& file : checkpoint.files()) {
    if (file.name.starts_with(store::kAttachmentPrefix)) {
      facts[{"file", file.name}] = std::to_string(file.size) + " bytes, xxh3 " + file.checksum;
    }
  }
  for (const std::string& section : checkpoint.section_names()) {
    const store::TensorSet set = checkpoint.section(section);
    for (const auto& [name, tensor] : set.tensors()) {
      facts[{"tensor", section + "/" + name}] =
          tensor.dtype + " " + safetensors::shape_text(tensor.shape);
    }
  }
  std::erase_if(facts, [](const auto& fact) { return is_incidental(fact.first); });
  return facts;
}

}  // namespace

std::vector<Difference> find_differences(const store::Checkpoint& first,
                                         const store::Checkpoint& second) {
  std::vector<Difference> found;
  Facts before = gather_facts(first);
  Facts after = gather_facts(second);
  for (const auto& [subject, value] : before) after.try_emplace(subject, "absent");
  for (const auto& [subject, value] : after) {
    const std::string& earlier = before.try_emplace(subject, "absent").first->second;
    if (earlier != value)
      found.push_back({subject.first, subject.second, earlier + " -> " + value});
  }

  for (const std::string& section : first.section_names()) {
    const store::TensorSet left = first.section(section);
    const store::TensorSet right = second.section(section);
    for (const auto& [name, tensor] : left.tensors()) {
      const Subject subject{"tensor", section + "/" + name};
      if (is_incidental(subject) || before.at(subject) != after.at(subject)) continue;
      const std::string change = compare_values(left, right, name);
      if (!change.empty()) found.push_back({subject.first, subject.second, change});
    }
  }
  return found;
}

}  // namespace dshost::host
