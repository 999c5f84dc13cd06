#include "functions.hpp"

namespace cpu::DSHOST_ISA {
namespace {

// LibTorch keeps places as 64-bit numbers.
using Places = int64_t __attribute__((vector_size(kLanes * sizeof(int64_t))));
using UnalignedPlaces [[gnu::aligned(8)]] = Places;

// visit(the output's offset, the first channel, the window's first pixel), for each vector.
template <class Visit>
[[gnu::flatten]] void for_each_output(const Pooling& p, const Visit& visit) {
  int64_t offset = 0;
  for (int64_t y = 0; y < p.output_height; ++y) {
    for (int64_t x = 0; x < p.output_width; ++x) {
      const int64_t corner = y * p.stride_height * p.input_width + x * p.stride_width;
      for (int64_t channel = 0; channel < p.channels; channel += kLanes, offset += kLanes) {
        visit(offset, channel, corner);
      }
    }
  }
}

template <class Visit>
void for_each_pixel(const Pooling& p, int64_t corner, const Visit& visit) {
  for (int64_t y = 0; y < p.window_height; ++y, corner += p.input_width) {
    for (int64_t x = 0; x < p.window_width; ++x) visit(corner + x);
  }
}

}  // namespace

void pool(const Pooling& pooling, const float* input, float* output, int64_t* places) {
  const Pooling p = pooling;
  for_each_output(p, [&](int64_t offset, int64_t channel, int64_t corner) {
    Vector best = splat(-__builtin_inff());
    Integers place = Integers{} + static_cast<int32_t>(corner);
    for_each_pixel(p, corner, [&](int64_t pixel) {
      // As in LibTorch, the first of equal values wins, and the last NaN.
      const Vector value = load(input + pixel * p.channels + channel);
      const Integers wins = (value > best) | (value != value);  // NOLINT(misc-redundant-expression)
      best = wins ? value : best;
      place = wins ? static_cast<int32_t>(pixel) : place;
    });
    store(output + offset, best);
    *reinterpret_cast<UnalignedPlaces*>(places + offset) = __builtin_convertvector(place, Places);
  });
}

void pool_backward(const Pooling& pooling, const float* gradient, const int64_t* places,
                   float* input_gradient) {
  const Pooling p = pooling;
  std::memset(input_gradient, 0, p.input_height * p.input_width * p.channels * sizeof(float));
  for_each_output(p, [&](int64_t offset, int64_t channel, int64_t corner) {
    const Vector incoming = load(gradient + offset);
    const Integers place = __builtin_convertvector(
        *reinterpret_cast<const UnalignedPlaces*>(places + offset), Integers);
    for_each_pixel(p, corner, [&](int64_t pixel) {
      float* const target = input_gradient + pixel * p.channels + channel;
      store(target, load(target) + (place == static_cast<int32_t>(pixel) ? incoming : Vector{}));
    });
  });
}

}  // namespace cpu::DSHOST_ISA
