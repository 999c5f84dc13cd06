// Shares the orthogonalisation among the ranks. In each round, every rank takes one matrix: the
// slices of its direction are brought together, and the rank sends the result to all.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <dshost/sdk/group.hpp>
#include <span>
#include <vector>

#include "matrix.hpp"
#include "orthogonalise.hpp"

namespace muon {

class Team {
 public:
  // Collective.
  Team(const dshost::Group& world, at::Device device, std::span<Matrix> matrices, bool diverges,
       int64_t steps)
      : ranks_(diverges ? world.split(world.rank(), 0, 1) : world),
        bf16_(at::device(device).dtype(at::kBFloat16)),
        steps_(steps) {
    const bool has_all = std::ranges::all_of(matrices, &Matrix::is_whole_here);
    const at::Tensor lacking = at::full({1}, has_all ? 0 : 1, bf16_.dtype(at::kFloat));
    world.sum(lacking).wait();
    is_sharded_ = lacking.item<float>() != 0;
    if (is_sharded_ && diverges) {
      throw dshost::UsageError(
          "muon cannot update sharded matrices under a strategy whose ranks hold different "
          "weights; use another optimizer or strategy");
    }

    // A round takes as long as its dearest matrix, so like goes with like.
    for (Matrix& matrix : matrices) order_.push_back(&matrix);
    std::ranges::stable_sort(order_, std::greater(), [](const Matrix* matrix) {
      return matrix->rows() * matrix->columns() * std::min(matrix->rows(), matrix->columns());
    });
  }

  // Collective.
  void update() const {
    std::vector<Matrix*> round;
    for (Matrix* matrix : order_) {
      // A rank without a slice cannot tell if there was a gradient, so shards pass over nothing.
      if (is_sharded_ || matrix->is_due()) round.push_back(matrix);
      if (std::ssize(round) == ranks_.size()) run_round(std::exchange(round, {}));
    }
    run_round(round);
  }

 private:
  void run_round(const std::vector<Matrix*>& round) const {
    at::Tensor mine;
    for (int32_t rank = 0; rank < std::ssize(round); ++rank) {
      const at::Tensor direction = whole_direction(*round[rank]);
      if (rank == ranks_.rank()) mine = direction;
    }
    if (mine.defined()) mine = orthogonalise(mine, steps_);
    for (int32_t rank = 0; rank < std::ssize(round); ++rank) {
      Matrix& matrix = *round[rank];
      const at::Tensor orthogonal =
          rank == ranks_.rank() ? mine : at::empty({matrix.rows(), matrix.columns()}, bf16_);
      ranks_.broadcast(orthogonal, rank).wait();
      if (matrix.is_due()) matrix.apply(orthogonal);
    }
  }

  [[nodiscard]] at::Tensor whole_direction(Matrix& matrix) const {
    if (!is_sharded_) return matrix.advance().to(bf16_).view({matrix.rows(), matrix.columns()});
    // One rank gives each element and the others give zero, so the sum rounds nothing.
    at::Tensor whole = at::zeros({matrix.rows(), matrix.columns()}, bf16_);
    if (matrix.is_due()) {
      const at::Tensor direction = matrix.advance();
      if (matrix.is_first_copy()) matrix.slice_of(whole).copy_(direction);
    }
    ranks_.sum(whole).wait();
    return whole;
  }

  dshost::Group ranks_;
  at::TensorOptions bf16_;  // on the accelerator, even if the slices are offloaded
  int64_t steps_;
  bool is_sharded_ = false;
  std::vector<Matrix*> order_;
};

}  // namespace muon
