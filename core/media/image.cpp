#include <png.h>

#include <algorithm>
#include <cmath>

#include "core/media/encode.hpp"

namespace dshost::media {
namespace {

constexpr int64_t kMostPixels = int64_t{1} << 26;
constexpr int64_t kLongestSide = 32768;
constexpr int64_t kGap = 2;

bool is_channel_count(int64_t length) { return length == 1 || length == 3 || length == 4; }

// Images side by side in rows, with a gap between them.
struct Grid {
  explicit Grid(const Array& pixels) {
    std::vector<int64_t> shape = pixels.shape;
    shape.insert(shape.begin(), 4 - shape.size(), 1);
    images = shape[0];
    channels = shape[1];
    image_height = shape[2];
    image_width = shape[3];
    columns = static_cast<int64_t>(std::ceil(std::sqrt(static_cast<double>(images))));
  }

  [[nodiscard]] int64_t width() const { return columns * (image_width + kGap) - kGap; }
  [[nodiscard]] int64_t height() const {
    return ((images - 1) / columns + 1) * (image_height + kGap) - kGap;
  }

  int64_t images;
  int64_t channels;
  int64_t image_height;
  int64_t image_width;
  int64_t columns;
};

uint8_t byte_of(uint8_t value) { return value; }

// NaN fails the comparison, and is black.
uint8_t byte_of(double value) {
  return value > 0 ? static_cast<uint8_t>(std::lround(std::min(value, 1.0) * 255)) : 0;
}

std::vector<uint8_t> interleave(const Array& pixels, const Grid& grid) {
  const int64_t stride = grid.width() * grid.channels;
  std::vector<uint8_t> canvas(stride * grid.height());
  pixels.visit([&](auto values) {
    auto next = values.begin();
    for (int64_t plane = 0; plane < grid.images * grid.channels; ++plane) {
      const int64_t image = plane / grid.channels;
      const int64_t top = image / grid.columns * (grid.image_height + kGap);
      const int64_t left = image % grid.columns * (grid.image_width + kGap);
      for (int64_t y = top; y < top + grid.image_height; ++y) {
        for (int64_t x = left; x < left + grid.image_width; ++x) {
          canvas[y * stride + x * grid.channels + plane % grid.channels] = byte_of(*next++);
        }
      }
    }
  });
  return canvas;
}

}  // namespace

void check_image(const Array& pixels) {
  const std::vector<int64_t>& shape = pixels.shape;
  const std::string rule = "an image is [H, W], [C, H, W] or [N, C, H, W], with C = 1, 3 or 4";
  if (shape.size() < 2 || shape.size() > 4) throw pixels.misshapen(rule);
  if (shape.size() > 2 && !is_channel_count(shape[shape.size() - 3])) {
    if (is_channel_count(shape.back())) {
      throw pixels.misshapen(rule + "; if its channels come last, use movedim(-1, -3)");
    }
    throw pixels.misshapen(rule + "; to show each channel in grey, use reshape({-1, 1, H, W})");
  }
  if (pixels.elements() == 0) throw pixels.misshapen("an image cannot be empty");

  const auto fits = [](const Grid& grid) {
    return std::max(grid.width(), grid.height()) <= kLongestSide &&
           grid.width() * grid.height() <= kMostPixels;
  };
  if (pixels.elements() > 4 * kMostPixels || !fits(Grid(pixels))) {
    throw pixels.misshapen("the limit is 2^26 pixels, and 32768 a side; log a part of it");
  }
}

Item encode_image(const Array& pixels) {
  const Grid grid(pixels);
  const std::vector<uint8_t> canvas = interleave(pixels, grid);
  Item item{.kind = DSH_MEDIA_IMAGE,
            .width = static_cast<int32_t>(grid.width()),
            .height = static_cast<int32_t>(grid.height()),
            .channels = static_cast<int32_t>(grid.channels)};

  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(item.width),
                  .height = static_cast<png_uint_32>(item.height),
                  .format = PNG_FORMAT_GRAY,
                  .flags = PNG_IMAGE_FLAG_FAST};
  if (grid.channels > 1) image.format = grid.channels == 3 ? PNG_FORMAT_RGB : PNG_FORMAT_RGBA;
  png_alloc_size_t length = PNG_IMAGE_PNG_SIZE_MAX(image);
  item.data.resize(length);
  if (png_image_write_to_memory(&image, item.data.data(), &length, /*convert_to_8_bit=*/0,
                                canvas.data(), /*row_stride=*/0, /*colormap=*/nullptr) == 0) {
    throw std::runtime_error(std::string("libpng: ") + image.message);
  }
  item.data.resize(length);
  item.data.shrink_to_fit();
  return item;
}

}  // namespace dshost::media
