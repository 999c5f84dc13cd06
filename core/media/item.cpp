#include "core/media/item.hpp"

#include <xxhash.h>

#include <array>
#include <cinttypes>
#include <cstdio>
#include <nlohmann/json.hpp>

namespace dshost::media {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Histogram, edges, counts, count, non_finite, sum, sum_of_squares)

namespace {

// One list for both directions. The time and the data are left to the callers.
template <class AnyItem, class Visit>
void for_each_field(AnyItem& item, const Visit& visit) {
  const auto each = [&](auto&... fields) { (visit(fields), ...); };
  each(item.kind, item.name, item.from, item.rank, item.step, item.epoch, item.width, item.height,
       item.channels, item.sample_rate, item.frames, item.histogram, item.value);
}

json fields_of(const Item& item) {
  json fields = json::array();
  for_each_field(item, [&](const auto& field) { fields.emplace_back(field); });
  return fields;
}

struct Format {
  const char* content_type;
  const char* extension;
};

constexpr std::array<Format, 3> kFormats{
    {{"text/plain; charset=utf-8", ".txt"}, {"image/png", ".png"}, {"audio/wav", ".wav"}}};

// Names that come out alike here still get different files, through the digest.
std::string folder_for(std::string_view name) {
  constexpr size_t kLongest = 80;
  std::string folder;
  for (const char c : name.substr(0, kLongest)) {
    const bool alphanumeric =
        (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
    if (alphanumeric || (c == '-' && !folder.empty())) {
      folder += c;
    } else if (!folder.ends_with('_')) {
      folder += '_';
    }
  }
  return folder;
}

std::string file_name_of(const Item& item) {
  std::array<char, 32> step{};
  std::array<char, 32> digest{};
  std::snprintf(step.data(), step.size(), "/step-%08" PRId64, item.step);
  std::snprintf(digest.data(), digest.size(), "-%016" PRIx64, item.digest());
  const bool ranked = item.from == DSH_MEDIA_EVERY_RANK;
  return folder_for(item.name) + step.data() +
         (ranked ? "-rank-" + std::to_string(item.rank) : "") + digest.data() +
         kFormats.at(item.kind).extension;
}

}  // namespace

uint64_t Item::digest() const {
  const std::vector<uint8_t> fields = json::to_cbor(fields_of(*this));
  return XXH3_64bits_withSeed(data.data(), data.size(), XXH3_64bits(fields.data(), fields.size()));
}

void Item::lend(const std::function<void(const dsh_media_item&)>& use) const {
  const bool has_data = kind < std::ssize(kFormats);
  const std::string terminated(data.begin(), data.end());
  const std::string file_name = has_data ? file_name_of(*this) : "";
  const dsh_histogram buckets{.size = DSH_HISTOGRAM_SIZE,
                              .bucket_count = histogram.counts.size(),
                              .edges = histogram.edges.data(),
                              .counts = histogram.counts.data(),
                              .count = histogram.count,
                              .non_finite = histogram.non_finite,
                              .sum = histogram.sum,
                              .sum_of_squares = histogram.sum_of_squares};
  use({.size = DSH_MEDIA_ITEM_SIZE,
       .kind = kind,
       .name = name.c_str(),
       .from = from,
       .rank = rank,
       .step = step,
       .epoch = epoch,
       .time = time,
       .data = has_data ? terminated.c_str() : nullptr,
       .length = data.size(),
       .content_type = has_data ? kFormats.at(kind).content_type : nullptr,
       .file_name = has_data ? file_name.c_str() : nullptr,
       .width = width,
       .height = height,
       .channels = channels,
       .sample_rate = sample_rate,
       .frames = frames,
       .histogram = kind == DSH_MEDIA_HISTOGRAM ? &buckets : nullptr,
       .value = value});
}

// CBOR, unlike JSON's text, carries NaN and raw bytes.
std::string pack(const std::vector<Item>& items) {
  json list = json::array();
  for (const Item& item : items) {
    list.push_back(json::array({fields_of(item), item.time, json::binary(item.data)}));
  }
  std::string bytes;
  json::to_cbor(list, bytes);
  return bytes;
}

std::vector<Item> unpack(std::string_view bytes) {
  std::vector<Item> items;
  for (const json& entry : json::from_cbor(bytes)) {
    Item& item = items.emplace_back();
    size_t next = 0;
    for_each_field(item, [&](auto& field) { entry.at(0).at(next++).get_to(field); });
    item.time = entry.at(1);
    item.data = entry.at(2).get_binary();
  }
  return items;
}

}  // namespace dshost::media
