// Runs a test with LibTorch's operators replaced in each way that this processor allows.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include <vector>

#include "plugins/accelerator/cpu/operators/operators.hpp"

namespace cpu {
namespace wide {
extern const Kernels kKernels;
}

inline void PrintTo(const Choice& choice, std::ostream* stream) {
  *stream << (choice.kernels != nullptr ? choice.kernels->name : "oneDNN");
}

inline std::vector<Choice> own_choices() {
  std::vector<Choice> choices{{&wide::kKernels, Matmul::kOwn}};
  for (const Kernels* kernels : runnable_kernels()) choices.push_back({kernels, Matmul::kOwn});
  return choices;
}

// Operators (at::mm) are the replaced ones, and LibTorch's own stay in reach (at::cpu::mm).
class Replaced : public testing::TestWithParam<Choice> {
 protected:
  Replaced() {
    at::manual_seed(1);
    at::set_num_threads(1);
  }

  std::shared_ptr<void> replacement = replace_operators(GetParam());
};

// In layout too: an exported model's code counts on LibTorch's strides.
inline void expect_close(const at::Tensor& actual, const at::Tensor& expected,
                         double tolerance = 1e-5) {
  ASSERT_EQ(actual.sizes(), expected.sizes());
  ASSERT_EQ(actual.scalar_type(), expected.scalar_type());
  EXPECT_EQ(actual.strides(), expected.strides());
  if (expected.numel() == 0) return;
  const at::Tensor exact = expected.to(at::kDouble);
  EXPECT_LE(actual.to(at::kDouble).sub(exact).abs().max().item<double>(),
            tolerance * std::max(exact.abs().max().item<double>(), 0.1));
}

template <class Compute>
void expect_the_same_on_any_threads(const Compute& compute) {
  const at::Tensor alone = compute();
  for (const int threads : {2, 3, 6}) {
    at::set_num_threads(threads);
    EXPECT_TRUE(compute().equal(alone)) << threads << " threads";
  }
  at::set_num_threads(1);
}

}  // namespace cpu
