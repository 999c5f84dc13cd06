// A matrix product in blocks. A block of the right operand is packed, and streams from the level-2
// cache past a few rows of the left one. Those are read in place: at the sizes of a training step,
// packing both operands, as BLAS libraries do, takes a fifth of the time.
#include "functions.hpp"

namespace cpu::DSHOST_ISA {
namespace {

constexpr int64_t kBlockFloats = int64_t{64} << 10U;  // half of the smallest level-2 cache
constexpr int64_t kBandRows = 48;
constexpr int64_t kBandStride =
    kDeepestBlock + 16;  // so that its rows fall in different cache sets
constexpr int64_t kStagingOffset = kBlockFloats + kBandStride * kBandRows;
constexpr int64_t kStagingFloats = int64_t{32} << 10U;
static_assert(kStagingOffset + kStagingFloats <= kProductScratch);

// Transposing a small result costs less than transposing a large right operand. Such a result has
// fewer rows than a quarter of `depth`.
bool is_cheaper_transposed(const Product& p, int64_t depth) {
  return p.right.column_stride != 1 && p.right.row_stride == 1 && p.result.column_stride == 1 &&
         4 * p.rows * p.columns < depth * (p.columns - round_up(p.rows, kLanes));
}

Product as_transposed(const Product& p) {
  return {.rows = p.columns,
          .columns = p.rows,
          .depth = p.depth,
          .left = transposed(p.right),
          .right = transposed(p.left),
          .addend = transposed(p.addend),
          .result = transposed(p.result),
          .scale = p.scale};
}

void pack_panels(const Product& block, float* panels) {
  const Input right = block.right;
  const int64_t depth = block.depth;
  const int64_t whole = right.column_stride == 1 ? block.columns / kTileColumns * kTileColumns : 0;
  // A few rows at a time: the source is read nearly in order, and the panels' lines, which may all
  // share a cache set, are not written at once.
  for (int64_t first = 0; first < depth; first += 4) {
    const int64_t end = least(first + 4, depth);
    for (int64_t column = 0; column < whole; column += kTileColumns) {
      for (int64_t row = first; row < end; ++row) {
        const float* source = right.data + row * right.row_stride + column;
        __builtin_prefetch(source + 4 * right.row_stride);
        float* target = panels + column * depth + row * kTileColumns;
        for (int64_t j = 0; j < kTileColumns; j += kLanes) store(target + j, load(source + j));
      }
    }
  }
  for (int64_t column = whole; column < block.columns; column += kTileColumns) {
    pack(from(right, 0, column), depth, least(kTileColumns, block.columns - column),
         panels + column * depth, kTileColumns);
  }
}

void multiply_block(Product block, float* scratch) {
  pack_panels(block, scratch);
  block.right = {scratch, kTileColumns, kTileColumns * block.depth};
  if (block.left.column_stride == 1) {
    multiply_tiles(block);
    return;
  }
  // In place, each step along a row would need a cache line of its own, often in the same set.
  float* const copy = scratch + kBlockFloats;
  for (int64_t row = 0; row < block.rows; row += kBandRows) {
    Product band = part_of(block, row, 0, 0);
    band.rows = least(kBandRows, band.rows);
    pack(band.left, band.rows, block.depth, copy, kBandStride);
    band.left = {copy, kBandStride, 1};
    multiply_tiles(band);
  }
}

// Calls visit with each `depth` of a product's terms, which add to those before.
template <class Visit>
void for_each_block(const Product& whole, int64_t depth, const Visit& visit) {
  for (int64_t done = 0; done < whole.depth; done += depth) {
    Product block = part_of(whole, 0, 0, done);
    block.depth = least(depth, block.depth);
    if (done > 0) block.addend = as_input(block.result);
    visit(block);
  }
}

void multiply_dense(const Product& whole, int64_t depth, float* scratch) {
  const int64_t columns = kTileColumns * even_size(parts_of(whole.columns, kTileColumns),
                                                   kBlockFloats / (depth * kTileColumns));
  for (int64_t column = 0; column < whole.columns; column += columns) {
    Product part = part_of(whole, 0, column, 0);
    part.columns = least(columns, part.columns);
    for_each_block(part, depth, [=](const Product& block) { multiply_block(block, scratch); });
  }
}

// The transposed result is built up in the scratch space, where its rows are consecutive.
void multiply_transposed(const Product& product, int64_t depth, float* scratch) {
  const Output staged{scratch + kStagingOffset, round_up(product.rows, kLanes), 1};
  const int64_t columns = even_size(product.columns, kStagingFloats / staged.row_stride);
  for (int64_t column = 0; column < product.columns; column += columns) {
    Product part = part_of(product, 0, column, 0);
    part.columns = least(columns, part.columns);
    Product turned = as_transposed(part);
    turned.result = staged;
    if (turned.addend.data != nullptr && turned.addend.column_stride > 1) {
      pack(turned.addend, turned.rows, turned.columns, staged.data, staged.row_stride);
      turned.addend = as_input(staged);
    }
    multiply_dense(turned, depth, scratch);
    copy(transposed(as_input(staged)), part.rows, part.columns, part.result.data,
         part.result.row_stride);
  }
}

}  // namespace

void multiply(const Product& product, float* scratch) {
  const int64_t depth =
      even_size(product.depth, product.left.column_stride == 1 ? kDeepestBlock : kDeepestCopy);
  Product sparse = product;
  sparse.columns = is_worth_skipping_zeros(product) ? product.columns / kLanes * kLanes : 0;
  if (sparse.columns > 0) {
    for_each_block(sparse, depth,
                   [=](const Product& block) { multiply_skipping_zeros(block, scratch); });
  }
  if (sparse.columns == product.columns) return;
  const Product rest = part_of(product, 0, sparse.columns, 0);
  (is_cheaper_transposed(rest, depth) ? multiply_transposed : multiply_dense)(rest, depth, scratch);
}

}  // namespace cpu::DSHOST_ISA
