#include "plugins/accelerator/cpu/onednn_products.hpp"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <array>
#include <cfloat>
#include <limits>
#include <vector>

namespace {

// The same shape in every layout that a product can meet.
std::vector<at::Tensor> layouts(int64_t rows, int64_t columns) {
  return {at::randn({rows, columns}),
          at::randn({columns, rows}).t(),
          at::randn({rows + 3, columns + 5}).narrow(0, 2, rows).narrow(1, 1, columns),
          at::randn({columns + 5, rows + 3}).t().narrow(0, 2, rows).narrow(1, 1, columns),
          at::randn({rows, columns, 2}).select(2, 1),
          at::randn({1, columns}).expand({rows, columns}),
          at::randn({rows, 1}).expand({rows, columns}),
          at::randn({}).expand({rows, columns}),
          at::randn({rows + columns}).as_strided({rows, columns}, {1, 1})};
}

void expect_close(const at::Tensor& actual, const at::Tensor& expected) {
  ASSERT_EQ(actual.sizes(), expected.sizes());
  EXPECT_EQ(actual.strides(), expected.strides());
  EXPECT_LE(actual.sub(expected).norm().item<double>(), 1e-5 * expected.norm().item<double>());
}

// Rows, depth and columns: large enough for oneDNN, vectors among them, then tiny and empty ones.
constexpr auto kShapes = std::to_array<std::array<int64_t, 3>>({{64, 50, 33},
                                                                {1, 300, 200},
                                                                {200, 1, 300},
                                                                {300, 200, 1},
                                                                {1, 40000, 1},
                                                                {3, 2, 4},
                                                                {0, 50, 900},
                                                                {900, 0, 50},
                                                                {50, 900, 0}});

class OnednnProducts : public testing::Test {
 protected:
  OnednnProducts() {
    at::manual_seed(1);
    at::set_num_threads(1);
  }
};

TEST_F(OnednnProducts, MmMatchesLibTorchOnTransposedStridedBroadcastAndEmptyOperands) {
  for (const auto& [rows, depth, columns] : kShapes) {
    for (const at::Tensor& left : layouts(rows, depth)) {
      for (const at::Tensor& right : layouts(depth, columns)) {
        SCOPED_TRACE(c10::str(left.sizes(), left.strides(), " x ", right.sizes(), right.strides()));
        const at::Tensor product = cpu::onednn_mm(left, right);
        // Against double precision, within what rounding can do to a sum of `depth` terms.
        const at::Tensor exact = at::cpu::mm(left.to(at::kDouble), right.to(at::kDouble));
        const at::Tensor scale = at::cpu::mm(left.abs(), right.abs());
        ASSERT_EQ(product.sizes(), exact.sizes());
        EXPECT_TRUE(product.sub(exact)
                        .abs()
                        .le(scale.mul(static_cast<float>(depth) * FLT_EPSILON))
                        .all()
                        .item<bool>());
      }
    }
  }
}

TEST_F(OnednnProducts, AddmmMatchesLibTorchForEveryShapeOfAddendAndBothFactors) {
  for (const auto& [rows, depth, columns] : kShapes) {
    const at::Tensor left = at::randn({rows, depth});
    const at::Tensor right = at::randn({columns, depth}).t();
    std::vector<at::Tensor> addends = layouts(rows, columns);
    addends.insert(addends.end(), {at::randn({columns}), at::randn({rows, 1}), at::randn({})});
    for (const at::Tensor& addend : addends) {
      for (const auto& [beta, alpha] :
           {std::pair(1.0, 1.0), {0.0, 2.0}, {-0.5, 0.25}, {2.0, 0.0}}) {
        expect_close(cpu::onednn_addmm(addend, left, right, beta, alpha),
                     at::cpu::addmm(addend, left, right, beta, alpha));
      }
    }
  }
}

TEST_F(OnednnProducts, AZeroBetaIgnoresANanAddend) {
  const at::Tensor matrix = at::randn({40, 40});
  const at::Tensor nans = at::full({40}, std::numeric_limits<float>::quiet_NaN());
  expect_close(cpu::onednn_addmm(nans, matrix, matrix, 0, 1), at::cpu::mm(matrix, matrix));
}

TEST_F(OnednnProducts, OtherTypesAndBadShapesGetLibTorchsAnswer) {
  const at::Tensor matrix = at::randn({40, 50});
  const at::Tensor doubles = matrix.to(at::kDouble);
  EXPECT_TRUE(cpu::onednn_mm(doubles, doubles.t()).equal(at::cpu::mm(doubles, doubles.t())));
  EXPECT_THROW(cpu::onednn_mm(matrix, matrix), c10::Error);
  EXPECT_THROW(cpu::onednn_mm(matrix, doubles.t()), c10::Error);
  EXPECT_THROW(cpu::onednn_addmm(at::randn({7}), matrix, matrix.t(), 1, 1), c10::Error);
}

TEST_F(OnednnProducts, RoutingReachesForwardAndBackwardAndEndsWithItsHandle) {
  const at::Tensor input = at::randn({600, 900});
  const at::Tensor bias = at::randn({70});
  const at::Tensor weight = at::randn({70, 900}).requires_grad_();
  const at::Tensor seed = at::randn({600, 70});
  const at::Tensor by_onednn = cpu::onednn_addmm(bias, input, weight.detach().t(), 1, 1);
  const at::Tensor by_libtorch = at::cpu::addmm(bias, input, weight.detach().t());
  ASSERT_FALSE(by_onednn.equal(by_libtorch)) << "the rounding must tell the two apart";
  {
    const auto routing = cpu::route_products_to_onednn();
    const at::Tensor output = at::linear(input, weight, bias);
    output.backward(seed);
    EXPECT_TRUE(output.equal(by_onednn));
    EXPECT_TRUE(weight.grad().equal(cpu::onednn_mm(seed.t(), input)));
  }
  EXPECT_TRUE(at::linear(input, weight, bias).equal(by_libtorch));
}

}  // namespace
