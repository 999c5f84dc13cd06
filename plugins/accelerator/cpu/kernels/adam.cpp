#include "functions.hpp"

namespace cpu::DSHOST_ISA {
namespace {

// The moments of a weight without gradient decay into denormal numbers, on which Intel's processors
// take a hundred times as long, and which move no weight.
class WithoutDenormals {
 public:
  WithoutDenormals() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  WithoutDenormals(const WithoutDenormals&) = delete;
  WithoutDenormals& operator=(const WithoutDenormals&) = delete;
  ~WithoutDenormals() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
};

}  // namespace

void adam(const AdamStep& step, float* values, const float* gradients, float* first_moments,
          float* second_moments, int64_t size) {
  const WithoutDenormals scope;
  for_each_vector(size, [=](int64_t i, int64_t count) {
    const Vector value = load(values + i, count);
    const Vector gradient = load(gradients + i, count) + step.coupled_decay * value;
    Vector first = load(first_moments + i, count);
    first += step.beta1_complement * (gradient - first);
    const Vector second =
        step.beta2 * load(second_moments + i, count) + step.beta2_complement * gradient * gradient;
    const Vector deviation = square_root(second) * step.deviation_factor + step.epsilon;
    store(first_moments + i, first, count);
    store(second_moments + i, second, count);
    store(values + i, value * step.kept - step.step_size * first / deviation, count);
  });
}

}  // namespace cpu::DSHOST_ISA
