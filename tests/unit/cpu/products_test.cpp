#include <ATen/core/Tensor.h>
#include <ATen/ops/_efficientzerotensor.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/dot.h>
#include <ATen/ops/dot_cpu_dispatch.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <torch/csrc/autograd/function.h>

#include <array>
#include <cfloat>
#include <limits>

#include "choices.hpp"

namespace cpu {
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

// Rows, depth and columns: ordinary ones, vectors, then tiny and empty ones.
constexpr auto kShapes = std::to_array<std::array<int64_t, 3>>({{64, 50, 33},
                                                                {5, 530, 70},
                                                                {1, 300, 200},
                                                                {200, 1, 300},
                                                                {300, 200, 1},
                                                                {1, 40000, 1},
                                                                {3, 2, 4},
                                                                {0, 50, 900},
                                                                {900, 0, 50},
                                                                {50, 900, 0}});

// Small whole numbers, whose products and sums are exact in any order.
at::Tensor whole(at::IntArrayRef shape, bool transposed = false) {
  const at::Tensor numbers = at::randint(-4, 5, shape, at::kFloat);
  return transposed ? numbers.mT().contiguous().mT() : numbers;
}

class Products : public Replaced {};

TEST_P(Products, MmMatchesLibTorchOnTransposedStridedBroadcastAndEmptyOperands) {
  for (const auto& [rows, depth, columns] : kShapes) {
    for (const at::Tensor& left : layouts(rows, depth)) {
      for (const at::Tensor& right : layouts(depth, columns)) {
        SCOPED_TRACE(c10::str(left.sizes(), left.strides(), " x ", right.sizes(), right.strides()));
        const at::Tensor product = at::mm(left, right);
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

TEST_P(Products, AddmmMatchesLibTorchForEveryShapeOfAddendAndBothFactors) {
  for (const auto& [rows, depth, columns] : kShapes) {
    const at::Tensor left = at::randn({rows, depth});
    const at::Tensor right = at::randn({columns, depth}).t();
    std::vector<at::Tensor> addends = layouts(rows, columns);
    addends.insert(addends.end(), {at::randn({columns}), at::randn({rows, 1}), at::randn({})});
    for (const at::Tensor& addend : addends) {
      for (const auto& [beta, alpha] :
           {std::pair(1.0, 1.0), {0.0, 2.0}, {-0.5, 0.25}, {2.0, 0.0}}) {
        expect_close(at::addmm(addend, left, right, beta, alpha),
                     at::cpu::addmm(addend, left, right, beta, alpha));
      }
    }
  }
}

TEST_P(Products, AZeroBetaIgnoresANanAddend) {
  const at::Tensor matrix = at::randn({40, 40});
  const at::Tensor nans = at::full({40}, std::numeric_limits<float>::quiet_NaN());
  expect_close(at::addmm(nans, matrix, matrix, 0, 1), at::cpu::mm(matrix, matrix));
}

TEST_P(Products, OtherTypesAndBadShapesGetLibTorchsAnswer) {
  const at::Tensor matrix = at::randn({40, 50});
  const at::Tensor doubles = matrix.to(at::kDouble);
  EXPECT_TRUE(at::mm(doubles, doubles.t()).equal(at::cpu::mm(doubles, doubles.t())));
  EXPECT_THROW(at::mm(matrix, matrix), c10::Error);
  EXPECT_THROW(at::mm(matrix, doubles.t()), c10::Error);
  EXPECT_THROW(at::addmm(at::randn({7}), matrix, matrix.t(), 1, 1), c10::Error);
}

TEST_P(Products, EveryEdgeOfATileAndABlockIsExact) {
  const auto pick = [](int64_t most) { return at::randint(1, most + 1, {}).item<int64_t>(); };
  for (int round = 0; round < 400; ++round) {
    const int64_t rows = pick(round % 5 == 0 ? 150 : 20);
    const int64_t depth = pick(round % 3 == 0 ? 1100 : 20);
    const int64_t columns = pick(round % 7 == 0 ? 600 : 80);
    const at::Tensor left = whole({rows, depth}, round % 2 == 0);
    const at::Tensor right = whole({depth, columns}, round % 4 < 2);
    const at::Tensor bias = whole({columns});
    ASSERT_TRUE(at::addmm(bias, left, right).equal(at::cpu::addmm(bias, left, right)))
        << left.sizes() << left.strides() << " x " << right.sizes() << right.strides();
  }
}

TEST_P(Products, BmmMatchesLibTorchOnAnyThreads) {
  for (const int threads : {1, 4}) {
    at::set_num_threads(threads);
    for (const int64_t count : {0, 1, 3, 9}) {
      const at::Tensor left = whole({count, 37, 50}, count == 3);
      for (const at::Tensor& right : {whole({count, 50, 41}), whole({count, 50, 41}, true),
                                      whole({1, 50, 41}).expand({count, 50, 41}),
                                      whole({50, 41, count}).permute({2, 0, 1})}) {
        expect_close(at::bmm(left, right), at::cpu::bmm(left, right), 0);
      }
    }
  }
}

TEST_P(Products, SixteenBitOperandsAreRoundedOnceAtTheEnd) {
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    const at::Tensor left = whole({40, 300}, true);
    const at::Tensor right = whole({300, 50});
    const at::Tensor bias = whole({50});
    expect_close(at::addmm(bias.to(type), left.to(type), right.to(type)),
                 at::cpu::addmm(bias, left, right).to(type), type == at::kHalf ? 0 : 0x1p-8);
  }
}

TEST_P(Products, SixteenBitOperandsMayOverlapThemselves) {
  const at::Tensor left = whole({64, 71}).to(at::kHalf).unfold(1, 64, 1).transpose(0, 1);
  const at::Tensor right = whole({8, 64, 40}).to(at::kHalf);
  expect_close(at::bmm(left, right), at::cpu::bmm(left, right), 0);
}

TEST_P(Products, LinearGivesNoGradientWhereItGetsNone) {
  const at::Tensor weight = whole({9, 20}).requires_grad_();
  const at::Tensor output = at::linear(whole({6, 20}), weight);
  EXPECT_FALSE((*output.grad_fn())({at::Tensor()})[1].defined());
}

TEST_P(Products, OutFormsFillResizeOrAccumulateAsLibTorchDoes) {
  const at::Tensor left = at::randn({40, 600});
  const at::Tensor right = at::randn({600, 50});
  const at::Tensor product = at::mm(left, right);
  at::Tensor out = at::full({40, 50}, std::numeric_limits<float>::quiet_NaN());
  const void* place = out.const_data_ptr();
  EXPECT_TRUE(at::mm_out(out, left, right).equal(product));
  EXPECT_EQ(out.const_data_ptr(), place);
  expect_close(at::addmm_out(out, out, left, right), product.mul(2));
  EXPECT_TRUE(at::addmm_out(out, right[0], left, right).equal(at::addmm(right[0], left, right)));

  at::Tensor batch = out.unsqueeze(0);
  EXPECT_TRUE(at::bmm_out(batch, left.unsqueeze(0), right.unsqueeze(0))[0].equal(product));
  at::Tensor empty = at::randn({0});
  expect_close(at::mm_out(empty, left, right), product);
  at::Tensor by_columns = at::randn({50, 40}).t();
  expect_close(at::mm_out(by_columns, left, right).contiguous(), product);
}

TEST_P(Products, ReplacingReachesForwardAndBackwardAndEndsWithItsHandle) {
  const at::Tensor input = at::randn({1100, 900});
  const at::Tensor bias = at::randn({70});
  const at::Tensor weight = at::randn({70, 900}).requires_grad_();
  const at::Tensor seed = at::randn({1100, 70});
  const at::Tensor by_libtorch = at::cpu::addmm(bias, input, weight.detach().t());

  const at::Tensor output = at::linear(input, weight, bias);
  output.backward(seed);
  EXPECT_FALSE(output.equal(by_libtorch)) << "the rounding must tell the two apart";
  expect_close(output, by_libtorch);
  EXPECT_FALSE(weight.grad().equal(at::cpu::mm(seed.t(), input)));
  EXPECT_TRUE(weight.grad().equal(at::mm(seed.t(), input)));

  replacement.reset();
  EXPECT_TRUE(at::linear(input, weight, bias).equal(by_libtorch));
}

// The output, then the gradients of those of input, weight and bias whose bit is in `trained`. With
// a `penalty`, the loss includes the input's gradient, so backward is differentiated in its turn.
std::vector<at::Tensor> through_linear(at::IntArrayRef shape, unsigned trained, bool has_bias,
                                       bool penalty = false) {
  at::manual_seed(4);
  std::vector<at::Tensor> parts{whole(shape), whole({9, shape.back()}), whole({9})};
  for (size_t i = 0; i < parts.size(); ++i) parts[i].requires_grad_((trained >> i & 1U) != 0);
  const at::Tensor output = at::linear(parts[0], parts[1], has_bias ? parts[2] : at::Tensor());
  std::vector<at::Tensor> results{output.relu_()};
  // Whatever backward does not need may change in the meantime.
  if (!parts[1].requires_grad()) parts[0].detach().zero_();
  if (!parts[0].requires_grad()) parts[1].detach().zero_();
  if (output.requires_grad()) output.backward(whole(output.sizes(), true), penalty, penalty);
  if (penalty) parts[0].grad().square().sum().backward();
  for (const at::Tensor& part : parts) {
    if (part.grad().defined()) results.push_back(part.grad());
  }
  return results;
}

TEST_P(Products, LinearHasLibTorchsGradientsWhateverIsTrained) {
  const auto every_case = [] {
    std::vector<at::Tensor> all = through_linear({6, 20}, 7, true, /*penalty=*/true);
    for (const std::vector<int64_t>& shape :
         {std::vector<int64_t>{6, 20}, {2, 3, 4, 20}, {1, 20}, {0, 20}, {6, 1}}) {
      for (unsigned bits = 0; bits < 16; ++bits) {
        std::ranges::copy(through_linear(shape, bits, bits >= 8), std::back_inserter(all));
      }
    }
    return all;
  };
  const std::vector<at::Tensor> ours = every_case();
  replacement.reset();
  const std::vector<at::Tensor> theirs = every_case();
  ASSERT_EQ(ours.size(), theirs.size());
  EXPECT_NE(ours[1].numel(), 0);
  for (size_t i = 0; i < ours.size(); ++i) EXPECT_TRUE(ours[i].equal(theirs[i])) << i;
}

class OwnProducts : public Replaced {};

TEST_P(OwnProducts, RoundAlikeOnAnyThreads) {
  for (const auto& [rows, columns] : {std::pair(300, 200), {20, 900}, {900, 10}}) {
    const at::Tensor left = at::randn({rows, 700});
    const at::Tensor right = at::randn({columns, 700}).t();
    const at::Tensor bias = at::randn({columns});
    expect_the_same_on_any_threads([&] { return at::addmm(bias, left, right, 1, 0.3); });
  }
}

TEST_P(OwnProducts, AFewRowsTimesAWideTransposedWeightAreExact) {
  for (const int64_t rows : {2, 37, 64, 100}) {
    const at::Tensor left = whole({rows, 1000}, rows == 37);
    const at::Tensor right = whole({1000, 1301}, true);
    EXPECT_TRUE(at::mm(left, right).equal(at::cpu::mm(left, right))) << rows;
    for (const at::Tensor& addend : {whole({1301}), whole({rows, 1}), whole({rows, 1301}, true)}) {
      EXPECT_TRUE(at::addmm(addend, left, right).equal(at::cpu::addmm(addend, left, right)))
          << rows << addend.sizes();
    }
  }
}

TEST_P(OwnProducts, DotIsExactAtEveryEdgeAndLeavesTheRestToLibTorch) {
  for (const int64_t size : {0, 1, 7, 16, 63, 64, 129, 16384, 16385, 200003}) {
    const at::Tensor left = whole({size});
    for (const at::Tensor& right : {left, whole({size}), whole({size, 2}).select(1, 1)}) {
      expect_close(at::dot(left, right), at::cpu::dot(left, right), 0);
    }
  }
  EXPECT_EQ(at::dot(at::_efficientzerotensor({64}), whole({64})).clone().item<float>(), 0);
  EXPECT_THROW(at::dot(whole({5}), whole({6})), c10::Error);
  EXPECT_THROW(at::dot(whole({2, 2}), whole({2, 2})), c10::Error);
  EXPECT_THROW(at::dot(whole({5}), whole({5}).to(at::kDouble)), c10::Error);
}

TEST_P(OwnProducts, DotRoundsAlikeOnAnyThreadsAndShowsAnOverflow) {
  const at::Tensor numbers = at::randn({1000003});
  const at::Tensor others = at::randn({1000003});
  expect_the_same_on_any_threads([&] { return at::dot(numbers, others); });
  const at::Tensor exact = numbers.to(at::kDouble);
  expect_close(at::dot(numbers, numbers), at::cpu::dot(exact, exact).to(at::kFloat), FLT_EPSILON);
  numbers[-1].fill_(1e20);
  EXPECT_TRUE(at::dot(numbers, numbers).isinf().item<bool>());
}

// About three quarters of it are zero.
at::Tensor rectified(int64_t rows, int64_t columns, bool transposed) {
  return (transposed ? at::randn({columns, rows}).t() : at::randn({rows, columns})).sub(0.7).relu();
}

TEST_P(OwnProducts, SkippingZerosChangesNoNumber) {
  const auto pick = [](int64_t least, int64_t most) {
    return at::randint(least, most + 1, {}).item<int64_t>();
  };
  for (int round = 0; round < 48; ++round) {
    const int64_t rows = 2 * pick(16, round % 5 == 0 ? 270 : 40);
    const int64_t depth = pick(32, round % 3 == 0 ? 1100 : 140);
    const int64_t columns = pick(128, 400);
    const at::Tensor left = rectified(rows, depth, round % 2 == 0);
    const at::Tensor right =
        round % 4 < 2 ? at::randn({depth, columns}) : at::randn({columns, depth}).t();
    const at::Tensor bias = at::randn({columns});
    const int beta = round % 8 < 4 ? 1 : 0;
    const at::Tensor product = at::addmm(bias, left, right, beta, 0.3);
    expect_close(product, at::cpu::addmm(bias, left, right, beta, 0.3));
    // Two rows are too few to skip anything.
    for (const int64_t row : {int64_t{0}, pick(0, rows - 2), rows - 2}) {
      ASSERT_TRUE(at::addmm(bias, left.narrow(0, row, 2), right, beta, 0.3)
                      .equal(product.narrow(0, row, 2)))
          << left.sizes() << left.strides() << " x " << right.sizes() << right.strides();
    }
  }
}

TEST_P(OwnProducts, ZeroTimesInfinityIsStillNan) {
  for (const float poison :
       {std::numeric_limits<float>::infinity(), std::numeric_limits<float>::quiet_NaN()}) {
    const at::Tensor left = rectified(40, 100, false);
    const at::Tensor right = at::randn({100, 200});
    right[70][150].fill_(poison);
    left[3][5].fill_(poison);
    const at::Tensor product = at::mm(left, right);
    EXPECT_TRUE(product.isnan().equal(at::cpu::mm(left, right).isnan()));
    EXPECT_EQ(product.isfinite().sum().item<int64_t>(), 39 * 199);
  }
}

INSTANTIATE_TEST_SUITE_P(Own, OwnProducts, testing::ValuesIn(own_choices()));
INSTANTIATE_TEST_SUITE_P(Own, Products, testing::ValuesIn(own_choices()));
INSTANTIATE_TEST_SUITE_P(Onednn, Products, testing::Values(Choice{nullptr, Matmul::kOnednn}));

}  // namespace
}  // namespace cpu
