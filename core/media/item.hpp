// One piece of media, encoded, on its way from any rank to rank 0's sinks.
#pragma once

#include <dshost/media.h>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace dshost::media {

struct Histogram {
  std::vector<double> edges;
  std::vector<int64_t> counts;
  int64_t count = 0;
  int64_t non_finite = 0;
  double sum = 0;
  double sum_of_squares = 0;
};

// The fields are those of dsh_media_item.
struct Item {
  int32_t kind = DSH_MEDIA_TEXT;
  std::string name;
  int32_t from = DSH_MEDIA_RANK_0;
  int32_t rank = 0;
  int64_t step = 0;
  int64_t epoch = 0;
  double time = 0;
  std::vector<uint8_t> data;
  int32_t width = 0;
  int32_t height = 0;
  int32_t channels = 0;
  int32_t sample_rate = 0;
  int64_t frames = 0;
  Histogram histogram;
  double value = 0;

  // Of everything but the time.
  [[nodiscard]] uint64_t digest() const;
  // Calls `use` with the item as the ABI shows it.
  void lend(const std::function<void(const dsh_media_item&)>& use) const;
};

std::string pack(const std::vector<Item>& items);
std::vector<Item> unpack(std::string_view bytes);

}  // namespace dshost::media
