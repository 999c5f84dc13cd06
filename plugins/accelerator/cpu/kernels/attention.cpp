// Attention, for a block of queries at a time. Scores are kept with a row a key and a column a
// query, so that a softmax runs down the rows, and never across a vector's lanes.
#include <array>

#include "functions.hpp"

namespace cpu::DSHOST_ISA {
namespace {

constexpr int64_t kBlock = 4 * kLanes;
using PerQuery = std::array<float, kBlock>;

// Scratch space, as padded row-major matrices.
class Space {
 public:
  explicit Space(float* floats) : next_(floats) {}

  Output take(int64_t rows, int64_t columns) {
    const Output matrix{next_, round_up(columns, kLanes), 1};
    next_ += rows * matrix.row_stride;
    return matrix;
  }

  Input copy(Input source, int64_t rows, int64_t columns) {
    const Output matrix = take(rows, columns);
    pack(source, rows, columns, matrix.data, matrix.row_stride);
    return as_input(matrix);
  }

 private:
  float* next_;
};

Input as_right(Input padded) { return {padded.data, padded.row_stride, kTileColumns}; }

void copy_row(Output target, int64_t row, Output source, int64_t width, float factor = 1) {
  for_each_vector(width, [&](int64_t j, int64_t count) {
    store(from(target, row, j).data, load(from(source, row, j).data) * factor, count);
  });
}

struct Block {
  Block(const Attention& head, int64_t first)
      : first(first),
        count(least(kBlock, head.query_count - first)),
        padded(round_up(count, kLanes)),
        keys(head.causal ? least(head.key_count, first + count) : head.key_count),
        causal(head.causal) {}

  // For the vector of queries at `column`: visit(key, lanes that may see it). Returns the first
  // key that none may see.
  template <class Visit>
  [[gnu::flatten]] int64_t for_each_key(int64_t column, const Visit& visit) const {
    const int64_t seen_by_all = causal ? least(keys, first + column + 1) : keys;
    const int64_t seen_by_some = least(keys, seen_by_all + kLanes - 1);
    for (int64_t key = 0; key < seen_by_all; ++key) visit(key, Integers{} == 0);
    for (int64_t key = seen_by_all; key < seen_by_some; ++key) {
      visit(key, lane_numbers() > static_cast<int32_t>(key - seen_by_all));
    }
    return seen_by_some;
  }

  void clear_from(int64_t key, Output matrix, int64_t column) const {
    for (; key < keys; ++key) store(from(matrix, key, column).data, Vector{});
  }

  // Each key's row of `by_key` times each query's row of `by_query`.
  Output products(Space& space, Input by_key, Input by_query, int64_t width, float scale) const {
    const Input right = space.copy(transposed(from(by_query, first, 0)), width, count);
    const Output result = space.take(keys, count);
    multiply_tiles({keys, padded, width, by_key, as_right(right), {}, result, scale});
    return result;
  }

  int64_t first;
  int64_t count;
  int64_t padded;
  int64_t keys;
  bool causal;
};

// Replaces scores with their exponentials, less the peak, and leaves the dividing for later.
void exponentiate(const Block& block, Output scores, PerQuery& peaks, PerQuery& sums) {
  for (int64_t column = 0; column < block.padded; column += kLanes) {
    const Output lane = from(scores, 0, column);
    Vector peak = load(lane.data);
    block.for_each_key(column, [&](int64_t key, Integers seen) {
      const Vector score = seen ? load(lane.data + key * lane.row_stride) : peak;
      peak = score > peak ? score : peak;
    });
    Vector sum{};
    const int64_t end = block.for_each_key(column, [&](int64_t key, Integers seen) {
      float* const place = lane.data + key * lane.row_stride;
      const Vector weight = seen ? exp(load(place) - peak) : Vector{};
      sum += weight;
      store(place, weight);
    });
    block.clear_from(end, scores, column);
    store(&peaks[column], peak);
    store(&sums[column], sum);
  }
}

// Turns scores into probabilities, and the probabilities' gradients into the scores'.
void differentiate_softmax(const Block& block, Output scores, Output gradients,
                           const PerQuery& log_sums, const PerQuery& means) {
  for (int64_t column = 0; column < block.padded; column += kLanes) {
    const Vector log_sum = load(&log_sums[column]);
    const Vector mean = load(&means[column]);
    const int64_t end = block.for_each_key(column, [&](int64_t key, Integers seen) {
      const int64_t place = key * scores.row_stride + column;
      const Vector probability = seen ? exp(load(scores.data + place) - log_sum) : Vector{};
      store(scores.data + place, probability);
      store(gradients.data + place, probability * (load(gradients.data + place) - mean));
    });
    block.clear_from(end, scores, column);
    block.clear_from(end, gradients, column);
  }
}

}  // namespace

int64_t attention_scratch(const Attention& head) {
  const int64_t width = round_up(head.width, kLanes);
  return head.key_count * (4 * width + 2 * kBlock) + 4 * kBlock * width;
}

void attend(const Attention& head, float* scratch) {
  Space lasting(scratch);
  const Input keys = lasting.copy(head.keys, head.key_count, head.width);
  const Input values = lasting.copy(head.values, head.key_count, head.width);
  for (int64_t first = 0; first < head.query_count; first += kBlock) {
    Space space = lasting;
    const Block block(head, first);
    const Output scores = block.products(space, keys, head.queries, head.width, head.scale);
    PerQuery peaks;
    PerQuery sums;
    exponentiate(block, scores, peaks, sums);

    const Output mixed = space.take(block.count, head.width);
    multiply_tiles({block.count,
                    mixed.row_stride,
                    block.keys,
                    transposed(as_input(scores)),
                    as_right(values),
                    {},
                    mixed,
                    1});
    for (int64_t i = 0; i < block.count; ++i) {
      copy_row(from(head.mixed, first, 0), i, mixed, head.width, 1 / sums[i]);
      *from(head.log_sums, first + i, 0).data = peaks[i] + __builtin_logf(sums[i]);
    }
  }
}

void attend_backward(const Attention& head, const AttentionGradients& gradients, float* scratch) {
  const int64_t width = head.width;
  Space lasting(scratch);
  const Input keys = lasting.copy(head.keys, head.key_count, width);
  const Input values = lasting.copy(head.values, head.key_count, width);
  const Output key_sums = lasting.take(2 * head.key_count, width);
  const Output value_sums = from(key_sums, head.key_count, 0);
  const int64_t padded = key_sums.row_stride;
  std::memset(key_sums.data, 0, 2 * head.key_count * padded * sizeof(float));

  for (int64_t first = 0; first < head.query_count; first += kBlock) {
    Space space = lasting;
    const Block block(head, first);
    const Input queries = space.copy(from(head.queries, first, 0), block.count, width);
    const Input incoming = space.copy(from(gradients.mixed, first, 0), block.count, width);
    PerQuery log_sums{};
    PerQuery means{};
    for (int64_t i = 0; i < block.count; ++i) {
      log_sums[i] = *from(head.log_sums, first + i, 0).data;
      means[i] = dot(from(incoming, i, 0).data, from(head.mixed, first + i, 0).data, width);
    }
    const Output weights = block.products(space, keys, head.queries, width, head.scale);
    const Output slopes = block.products(space, values, gradients.mixed, width, 1);
    differentiate_softmax(block, weights, slopes, log_sums, means);

    multiply_tiles({block.keys, padded, block.count, as_input(weights), as_right(incoming),
                    as_input(value_sums), value_sums, 1});
    multiply_tiles({block.keys, padded, block.count, as_input(slopes), as_right(queries),
                    as_input(key_sums), key_sums, head.scale});
    multiply_tiles({block.count,
                    width,
                    block.keys,
                    transposed(as_input(slopes)),
                    as_right(keys),
                    {},
                    from(gradients.queries, first, 0),
                    head.scale});
  }
  for (int64_t key = 0; key < head.key_count; ++key) {
    copy_row(gradients.keys, key, key_sums, width);
    copy_row(gradients.values, key, value_sums, width);
  }
}

}  // namespace cpu::DSHOST_ISA
