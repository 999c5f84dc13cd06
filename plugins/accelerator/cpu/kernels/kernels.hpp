// The plugin's own fp32 kernels, free of LibTorch and of threads. They are compiled once for each
// instruction set, and reached through that set's table.
#pragma once

#include <cstdint>
#include <span>

namespace cpu {

// Strides count elements, and may be zero.
template <class Element>
struct Strided {
  Element* data;
  int64_t row_stride;
  int64_t column_stride;
};
using Input = Strided<const float>;
using Output = Strided<float>;

// The part of a matrix from a row and a column on.
template <class Element>
[[gnu::always_inline]] inline Strided<Element> from(Strided<Element> matrix, int64_t row,
                                                    int64_t column) {
  if (matrix.data != nullptr)
    matrix.data += row * matrix.row_stride + column * matrix.column_stride;
  return matrix;
}

// result = scale * left x right + addend, with no dimension empty. The addend may be absent (null)
// or be the result itself. An element's value does not depend on which others are computed with it.
struct Product {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  Input left;
  Input right;
  Input addend;
  Output result;
  float scale;
};
inline constexpr int64_t kProductScratch = int64_t{160} << 10U;

// One head. Every matrix has a row a position, and consecutive columns.
struct Attention {
  int64_t query_count;
  int64_t key_count;
  int64_t width;
  bool causal;
  float scale;
  Input queries;
  Input keys;
  Input values;
  Output mixed;     // read, not written, by the backward pass
  Output log_sums;  // likewise; one column, of each query's log-sum-exp
};

struct AttentionGradients {
  Input mixed;
  Output queries;
  Output keys;
  Output values;
};

struct AdamStep {
  float coupled_decay;  // Adam's: this much of the value joins the gradient
  float kept;           // AdamW's: what decay leaves of the value
  float beta1_complement;
  float beta2;
  float beta2_complement;
  float step_size;         // the rate over the first moment's bias correction
  float deviation_factor;  // one over the root of the second's
  float epsilon;
};

// Consecutive rows.
struct LayerNorm {
  int64_t rows;
  int64_t width;
  const float* input;
  const float* weight;
  float* means;               // written forward, read backward
  float* inverse_deviations;  // likewise
};

// One channels-last image, in windows that lie wholly inside it.
struct Pooling {
  int64_t channels;
  int64_t input_height, input_width;
  int64_t output_height, output_width;
  int64_t window_height, window_width;
  int64_t stride_height, stride_width;
};

// Scratch space counts floats, and is aligned to 64 bytes.
struct Kernels {
  const char* name;
  int64_t lanes;

  void (*multiply)(const Product& product, float* scratch);
  float (*dot)(const float* left, const float* right, int64_t size);

  int64_t (*attention_scratch)(const Attention& head);
  void (*attend)(const Attention& head, float* scratch);
  void (*attend_backward)(const Attention& head, const AttentionGradients& gradients,
                          float* scratch);

  // With the tanh approximation.
  void (*gelu)(const float* input, float* output, int64_t size);
  void (*gelu_backward)(const float* gradient, const float* input, float* output, int64_t size);

  void (*adam)(const AdamStep& step, float* values, const float* gradients, float* first_moments,
               float* second_moments, int64_t size);

  void (*normalise)(const LayerNorm& layer, const float* bias, float epsilon, float* output);
  // Adds to the gradients of weight and bias.
  void (*normalise_backward)(const LayerNorm& layer, const float* gradient, float* input_gradient,
                             float* weight_gradient, float* bias_gradient);

  // The channels must be a multiple of `lanes`. `places` are pixel numbers within the image.
  void (*pool)(const Pooling& pooling, const float* input, float* output, int64_t* places);
  void (*pool_backward)(const Pooling& pooling, const float* gradient, const int64_t* places,
                        float* input_gradient);
};

// Those that this processor can run, the widest first.
std::span<const Kernels* const> runnable_kernels();

}  // namespace cpu
