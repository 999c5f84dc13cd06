// An embedding's gradient, added to a table in place. A frequent token has thousands of rows, so
// each token's run is cut into pieces, which are summed first.
#include "device.cuh"

namespace gpu::kernels {
namespace {

constexpr int kLanes = kRowWidthStep;
constexpr int kMostThreads = 256;
constexpr int64_t kPiece = 32;

__device__ bool continues_a_run(const RowSum& job, int64_t at) {
  return at > 0 && job.tokens[at - 1] == job.tokens[at];
}

// Sums `count` rows into `target`. `row_at` gives the address of each.
template <class RowAt>
__device__ void sum_rows(int width, int count, RowAt row_at, float* target, bool adds) {
  for (int column = thread_index() * kLanes; column < width; column += block_threads() * kLanes) {
    Values<kLanes> sum = adds ? load<kLanes>(target + column) : Values<kLanes>{};
#pragma unroll 4
    for (int row = 0; row < count; ++row) {
      const Values<kLanes> term = load<kLanes>(row_at(row) + column);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) sum.at[i] += term.at[i];
    }
    store(target + column, sum);
  }
}

// A run's first piece goes into the table, and each later one into a row of `parts`.
__global__ void __launch_bounds__(kMostThreads) pieces_kernel(const RowSum job) {
  const int64_t first = block_index();
  const int64_t token = job.tokens[first];
  const bool continues = continues_a_run(job, first);
  if (token == job.skipped || (continues && first % kPiece != 0)) return;
  int64_t end = first + 1;
  while (end < job.count && end % kPiece != 0 && job.tokens[end] == token) ++end;
  sum_rows(
      job.width, static_cast<int>(end - first),
      [&](int row) { return job.rows + job.order[first + row] * job.width; },
      continues ? job.parts + first / kPiece * job.width : job.table + token * job.width,
      /*adds=*/!continues);
}

// The block of a run's second piece adds all the later ones.
__global__ void __launch_bounds__(kMostThreads) later_pieces_kernel(const RowSum job) {
  const int64_t first = block_index();
  const int64_t token = job.tokens[first * kPiece];
  const auto is_later = [&](int64_t piece) {
    return piece * kPiece < job.count && job.tokens[piece * kPiece] == token &&
           continues_a_run(job, piece * kPiece);
  };
  if (token == job.skipped || !is_later(first) || is_later(first - 1)) return;
  int64_t end = first + 1;
  while (is_later(end)) ++end;
  sum_rows(
      job.width, static_cast<int>(end - first),
      [&](int row) { return job.parts + (first + row) * job.width; }, job.table + token * job.width,
      /*adds=*/true);
}

}  // namespace

int64_t row_sum_parts(int64_t count) { return divide_up(count, kPiece); }

void add_rows(const RowSum& job) {
  const int threads = whole_warps(job.width / kLanes, kMostThreads);
  launch(pieces_kernel, job.count, threads, job);
  launch(later_pieces_kernel, row_sum_parts(job.count), threads, job);
}

}  // namespace gpu::kernels
