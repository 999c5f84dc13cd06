// The members of Kernels, for one instruction set, and the parts that they share.
#pragma once

#include "vector.hpp"

namespace cpu::DSHOST_ISA {

// A tile of the result stays in registers: 12 of AVX2's 16, or 24 of AVX-512's 32.
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kTileVectors = kLanes / 4;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

// A block's depth, and that of one whose left operand must be copied. That is copied again for each
// block of columns, and shallow blocks are wider.
inline constexpr int64_t kDeepestBlock = 512;
inline constexpr int64_t kDeepestCopy = 256;

// What is left of a product from a row, a column and a depth on.
inline Product part_of(const Product& whole, int64_t row, int64_t column, int64_t depth) {
  return {.rows = whole.rows - row,
          .columns = whole.columns - column,
          .depth = whole.depth - depth,
          .left = from(whole.left, row, depth),
          .right = from(whole.right, depth, column),
          .addend = from(whole.addend, row, column),
          .result = from(whole.result, row, column),
          .scale = whole.scale};
}

bool is_worth_skipping_zeros(const Product& product);
// For one block's depth, and columns that fill whole vectors.
void multiply_skipping_zeros(const Product& block, float* scratch);

// Reads its operands where they are, so they should be in the cache. The right one's rows are
// consecutive and padded to whole vectors; its column stride is from one tile's columns to the
// next.
void multiply_tiles(const Product& product);

// Into rows that are `stride` apart. It is quick for a source whose row stride is one.
void copy(Input source, int64_t rows, int64_t columns, float* target, int64_t stride);
// Likewise from any source, and pads the rows with zeros to whole vectors.
void pack(Input source, int64_t rows, int64_t columns, float* target, int64_t stride);

void multiply(const Product& product, float* scratch);
float dot(const float* left, const float* right, int64_t size);
int64_t attention_scratch(const Attention& head);
void attend(const Attention& head, float* scratch);
void attend_backward(const Attention& head, const AttentionGradients& gradients, float* scratch);
void gelu(const float* input, float* output, int64_t size);
void gelu_backward(const float* gradient, const float* input, float* output, int64_t size);
void adam(const AdamStep& step, float* values, const float* gradients, float* first_moments,
          float* second_moments, int64_t size);
void normalise(const LayerNorm& layer, const float* bias, float epsilon, float* output);
void normalise_backward(const LayerNorm& layer, const float* gradient, float* input_gradient,
                        float* weight_gradient, float* bias_gradient);
void pool(const Pooling& pooling, const float* input, float* output, int64_t* places);
void pool_backward(const Pooling& pooling, const float* gradient, const int64_t* places,
                   float* input_gradient);

}  // namespace cpu::DSHOST_ISA
