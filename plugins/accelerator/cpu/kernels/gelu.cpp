// x (1 + tanh u) / 2 is x / (1 + exp(-2u)), and one exponential costs a fifth of a careful tanh.
#include "functions.hpp"

namespace cpu::DSHOST_ISA {
namespace {

// 2u = x (kLinear + kCubic x^2)
constexpr float kLinear = 1.5957691216F;
constexpr float kCubic = kLinear * 0.044715F;

Vector denominator(Vector x) { return 1 + exp(x * (-kLinear - kCubic * (x * x))); }

}  // namespace

void gelu(const float* input, float* output, int64_t size) {
  for_each_vector(size, [=](int64_t i, int64_t count) {
    const Vector x = load(input + i, count);
    store(output + i, x / denominator(x), count);
  });
}

void gelu_backward(const float* gradient, const float* input, float* output, int64_t size) {
  for_each_vector(size, [=](int64_t i, int64_t count) {
    const Vector x = load(input + i, count);
    const Vector gate = 1 / denominator(x);
    const Vector slope = gate + gate * (1 - gate) * x * (kLinear + 3 * kCubic * (x * x));
    store(output + i, load(gradient + i, count) * slope, count);
  });
}

}  // namespace cpu::DSHOST_ISA
