#include "functions.hpp"

namespace cpu::DSHOST_ISA {
namespace {

// The mean of term(first, count) over a row. Lanes from `count` on are left out.
template <class Term>
[[gnu::flatten]] float mean_of(int64_t width, const Term& term) {
  Vector even{};
  Vector odd{};
  int64_t i = 0;
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
    even += term(i, kLanes);
    odd += term(i + kLanes, kLanes);
  }
  for_each_vector(width - i, [&](int64_t j, int64_t count) {
    even += lane_numbers() < static_cast<int32_t>(count) ? term(i + j, count) : Vector{};
  });
  return sum_of_lanes(even + odd) / static_cast<float>(width);
}

}  // namespace

void normalise(const LayerNorm& layer, const float* bias, float epsilon, float* output) {
  const int64_t width = layer.width;
  const float* const weight = layer.weight;
  for (int64_t row = 0; row < layer.rows; ++row, output += width) {
    const float* const x = layer.input + row * width;
    const float mean = mean_of(width, [=](int64_t i, int64_t count) { return load(x + i, count); });
    const float variance = mean_of(width, [=](int64_t i, int64_t count) {
      const Vector centred = load(x + i, count) - mean;
      return centred * centred;
    });
    const float factor = 1 / __builtin_sqrtf(variance + epsilon);
    for_each_vector(width, [=](int64_t i, int64_t count) {
      const Vector normal = (load(x + i, count) - mean) * factor;
      store(output + i, normal * load(weight + i, count) + load(bias + i, count), count);
    });
    layer.means[row] = mean;
    layer.inverse_deviations[row] = factor;
  }
}

void normalise_backward(const LayerNorm& layer, const float* gradient, float* input_gradient,
                        float* weight_gradient, float* bias_gradient) {
  const int64_t width = layer.width;
  const float* const weight = layer.weight;
  for (int64_t row = 0; row < layer.rows; ++row, gradient += width, input_gradient += width) {
    const float* const x = layer.input + row * width;
    const float mean = layer.means[row];
    const float factor = layer.inverse_deviations[row];
    const auto normal = [=](int64_t i, int64_t count) {
      return (load(x + i, count) - mean) * factor;
    };
    const auto weighted = [=](int64_t i, int64_t count) {
      return load(gradient + i, count) * load(weight + i, count);
    };
    const float offset = mean_of(width, weighted);
    const float slope = mean_of(
        width, [=](int64_t i, int64_t count) { return weighted(i, count) * normal(i, count); });
    for_each_vector(width, [=](int64_t i, int64_t count) {
      const Vector incoming = load(gradient + i, count);
      const Vector value = normal(i, count);
      store(input_gradient + i, (weighted(i, count) - offset - value * slope) * factor, count);
      store(weight_gradient + i, load(weight_gradient + i, count) + incoming * value, count);
      store(bias_gradient + i, load(bias_gradient + i, count) + incoming, count);
    });
  }
}

}  // namespace cpu::DSHOST_ISA
