// The memory-bound parts of a training step. Nothing here knows LibTorch, waits for the device or
// copies from the host, so a CUDA graph can capture all of it. There are no atomics, and the order
// of every sum follows from the sizes alone.
//
// Arrays are contiguous, not empty and 16-byte aligned, unless a comment says otherwise.
#pragma once

#include <cstdint>
#include <span>

namespace gpu {

enum class Type : uint8_t { kFloat, kBf16, kHalf };
enum class Activation : uint8_t { kNone, kGelu, kGeluTanh };

// The cudaStream_t that every kernel is launched on. Another library defines it.
void* current_stream();

namespace kernels {

// `narrow` has 16 bits.
void add(const float* wide, const void* narrow, Type type, float* sum, int64_t count);

void gelu(Activation form, Type type, const void* input, void* output, int64_t count);
void gelu_backward(Activation form, Type type, const void* d_output, const void* input,
                   void* d_input, int64_t count);

void swiglu(Type type, const void* gate, const void* value, void* output, int64_t count);
void swiglu_backward(Type type, const void* d_output, const void* gate, const void* value,
                     void* d_gate, void* d_value, int64_t count);

struct Rotation {
  Type type;
  const void* input;  // [tokens, heads, 2 * half]
  void* output;
  const float* cosines;  // [length, half]
  const float* sines;
  int64_t tokens;
  int length;
  int heads;
  int half;
  bool backwards;
};
void rotate(const Rotation& job);

struct ColumnSum {
  Type type;
  const void* matrix;
  int64_t rows;
  int64_t columns;
  float* sums;
  // If not null, this takes the second half of the sums.
  float* second_half;
  // [column_sum_parts(), columns], if there is more than one part.
  float* parts;
  // With an activation, the matrix is its output's gradient, and `d_input` is written and summed.
  Activation activation;
  const void* input;
  void* d_input;
};
int64_t column_sum_parts(int64_t rows, Activation activation);
void column_sum(const ColumnSum& job);

inline constexpr int kRowWidthStep = 4;

// Adds rows[order[i]] to table[tokens[i]], for each i whose token is not `skipped`.
struct RowSum {
  const float* rows;
  const int32_t* tokens;  // sorted
  const int64_t* order;
  int64_t count;
  int width;
  int64_t skipped;
  float* table;
  float* parts;  // [row_sum_parts(), width]
};
int64_t row_sum_parts(int64_t count);
void add_rows(const RowSum& job);

// LayerNorm if the rows are centred, and otherwise RMSNorm.
struct NormShape {
  Type stream_type;
  Type normed_type;  // also the branch's; the stream's too, unless that is fp32
  int64_t rows;
  int width;
  bool centred;
};
inline constexpr int kNormWidthStep = 4;
inline constexpr int kWidestNorm = 4096;

struct Norm {
  NormShape shape;
  const void* stream;
  const void* branch;  // or null, and then `sum` is not written
  const float* gain;
  const float* bias;  // or null
  float epsilon;
  void* sum;
  void* normed;
  float* moments;  // [rows, 2]: the mean and the inverse deviation
};
void add_norm(const Norm& job);

struct NormBackward {
  NormShape shape;
  const void* d_normed;
  const void* d_sum;  // or null
  const void* sum;
  const float* gain;
  const float* moments;
  void* d_stream;
  void* d_branch;  // or null
  float* d_gain;
  float* d_bias;
  float* parts;  // [norm_parts(), 2 * width]
};
int64_t norm_parts(int64_t rows);
void add_norm_backward(const NormBackward& job);

struct Classification {
  Type type;
  const void* logits;
  const int64_t* targets;  // 8-byte aligned
  int64_t rows;
  int classes;
  int64_t ignored;
};

struct CrossEntropy {
  Classification batch;
  float* losses;    // one a row
  float* log_sums;  // one a row
  float* total;     // or null
  float* divisor;   // of the total: 1, or for a mean the number of rows that count
  bool mean;
};
void cross_entropy(const CrossEntropy& job);

struct CrossEntropyBackward {
  Classification batch;
  const float* log_sums;
  const float* d_loss;   // 4-byte aligned
  const float* divisor;  // or null, if `d_loss` has a number for each row
  void* d_logits;        // may be the logits
};
void cross_entropy_backward(const CrossEntropyBackward& job);

// The arrays below may be empty, and need only their elements' alignment.
struct Floats {
  const float* data;
  int64_t count;
};
int64_t sum_squares_parts(std::span<const Floats> arrays);
void sum_squares(std::span<const Floats> arrays, double* parts, double* total);

struct AdamSlice {
  float* value;
  const float* gradient;
  float* first;
  float* second;
  void* copy;  // or null
  const float* number;
  int64_t count;
};

struct AdamRule {
  Type copy_type;
  const float* rate;
  const float* correction;  // these three may be null
  const float* clip;
  const float* skip;
  double beta1;
  double beta2;
  double epsilon;
  double decay;
  bool decoupled;
};
void adam(std::span<const AdamSlice> slices, const AdamRule& rule);

}  // namespace kernels
}  // namespace gpu
