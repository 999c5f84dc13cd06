#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

#include <functional>
#include <limits>

#include "choices.hpp"

namespace cpu {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Layer = std::function<Tensors(const Tensors&)>;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The layer's outputs, and then the first one's gradients, in the layouts that its kernels give.
Tensors outputs_and_gradients(const Layer& layer, const Tensors& inputs) {
  Tensors leaves;
  Tensors gradients(inputs.size());
  for (const Tensor& input : inputs) {
    leaves.push_back(input.detach().requires_grad_());
    leaves.back().register_hook([&, i = leaves.size() - 1](const Tensor& g) { gradients[i] = g; });
  }
  Tensors results = layer(leaves);
  at::manual_seed(2);
  results[0].backward(at::randn(results[0].sizes()).to(results[0].scalar_type()));
  results.insert(results.end(), gradients.begin(), gradients.end());
  return results;
}

Tensor flattened(Tensors tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.detach().flatten().to(at::kDouble);
  return at::cat(tensors);
}

class Layers : public Replaced {
 protected:
  template <class Compute>
  auto by_libtorch(const Compute& compute) {
    replacement.reset();
    auto result = compute();
    replacement = replace_operators(GetParam());
    return result;
  }

  // Returns whether anything rounded differently, which shows that our kernels ran.
  bool expect_as_libtorch(const Layer& layer, const Tensors& inputs, double tolerance = 1e-5) {
    const auto compute = [&] { return outputs_and_gradients(layer, inputs); };
    const Tensors ours = compute();
    const Tensors theirs = by_libtorch(compute);
    for (size_t i = 0; i < ours.size(); ++i) {
      SCOPED_TRACE(c10::str("result ", i, " for ", inputs[0].sizes(), inputs[0].strides()));
      expect_close(ours[i], theirs[i], tolerance);
    }
    return !flattened(ours).equal(flattened(theirs));
  }

  void expect_nans_as_libtorch(const Layer& layer, const Tensors& inputs) {
    const auto compute = [&] { return flattened(outputs_and_gradients(layer, inputs)).isfinite(); };
    const Tensor finite = compute();
    EXPECT_FALSE(finite.all().item<bool>());
    EXPECT_TRUE(finite.equal(by_libtorch(compute)));
  }
};

Layer attention(bool causal, std::optional<double> scale = {},
                const std::optional<Tensor>& mask = {}) {
  return [=](const Tensors& x) {
    auto [mixed, log_sums] =
        at::_scaled_dot_product_flash_attention_for_cpu(x[0], x[1], x[2], 0, causal, mask, scale);
    return Tensors{mixed, log_sums};
  };
}

Tensors gelu(const Tensors& x) { return {at::gelu(x[0], "tanh")}; }

Tensors layer_norm(const Tensors& x) {
  auto [y, means, factors] = at::native_layer_norm(x[0], {x[0].size(-1)}, x[1], x[2], 1e-5);
  return {y, means, factors};
}

Layer pooling(const std::vector<int64_t>& window, const std::vector<int64_t>& stride,
              int64_t padding = 0) {
  return [=](const Tensors& x) {
    auto [y, places] = at::max_pool2d_with_indices(x[0], window, stride, padding);
    return Tensors{y, places};
  };
}

TEST_P(Layers, AttentionMatchesLibTorchForAnyLengthsAndWidth) {
  for (const auto& [queries, keys, width] : {std::tuple(128, 128, 32),
                                             {2, 2, 1},
                                             {33, 33, 7},
                                             {70, 19, 24},
                                             {19, 150, 80},
                                             {65, 1, 8}}) {
    for (const bool causal : {false, true}) {
      const Tensors inputs{at::randn({2, 3, queries, width}), at::randn({2, 3, keys, width}),
                           at::randn({2, 3, keys, width})};
      // With one key, the scores' gradients are nothing but rounding.
      EXPECT_TRUE(expect_as_libtorch(attention(causal), inputs, keys == 1 ? 1e-4 : 1e-5));
    }
  }
}

TEST_P(Layers, AttentionTakesAModelsLayoutsAndLargeScores) {
  Tensors packed = at::randn({2, 50, 3, 4, 16}).permute({2, 0, 3, 1, 4}).unbind();
  EXPECT_TRUE(expect_as_libtorch(attention(true), packed));
  EXPECT_TRUE(expect_as_libtorch(attention(true, 30), packed, 1e-3));
  packed[1] = packed[1].narrow(1, 0, 1).expand({2, 4, 50, 16});
  EXPECT_TRUE(expect_as_libtorch(attention(false), packed));
  for (Tensor& part : packed) part = part.to(at::kBFloat16);
  EXPECT_TRUE(expect_as_libtorch(attention(true), packed, 2e-2));
}

TEST_P(Layers, AttentionLeavesAMaskOrGroupedHeadsToLibTorch) {
  const Tensors inputs = at::randn({3, 2, 4, 20, 8}).unbind();
  EXPECT_FALSE(expect_as_libtorch(attention(false, {}, at::randn({20, 20})), inputs));
  EXPECT_FALSE(expect_as_libtorch(
      attention(true), {inputs[0], inputs[1].narrow(1, 0, 2), inputs[2].narrow(1, 0, 2)}));
}

TEST_P(Layers, AttentionPassesANanOn) {
  const Tensors inputs = at::randn({3, 2, 2, 40, 8}).unbind();
  inputs[1][1][0][17][3] = kNan;
  const Tensor finite = attention(true)(inputs)[0].isfinite().all(3);
  EXPECT_EQ(finite.logical_not().sum().item<int64_t>(), 40 - 17);
  EXPECT_TRUE(finite[1][0].narrow(0, 0, 17).all().item<bool>());
}

TEST_P(Layers, GeluIsExactToRoundingEverywhere) {
  const Tensor x = at::linspace(-12, 12, 100003);
  const Tensors ours = outputs_and_gradients(gelu, {x});
  const Tensors exact = outputs_and_gradients(gelu, {x.to(at::kDouble)});
  EXPECT_TRUE(ours[0].to(at::kDouble).allclose(exact[0], 3e-7, 1e-7));
  EXPECT_TRUE(ours[1].to(at::kDouble).allclose(exact[1], 3e-6, 1e-6));

  EXPECT_TRUE(expect_as_libtorch(gelu, {at::randn({7, 13})}));
  expect_as_libtorch(gelu, {at::linspace(-1e9, 1e9, 11)});
  expect_as_libtorch(gelu, {at::randn({7, 13}).to(at::kBFloat16)}, 1e-2);
  EXPECT_FALSE(expect_as_libtorch(gelu, {at::randn({7, 13}).t()}));
  for (const float bad : {kNan, kInfinity, -kInfinity}) {
    expect_nans_as_libtorch(gelu, {at::cat({at::randn({20}), at::full({1}, bad)})});
  }
}

TEST_P(Layers, LayerNormMatchesLibTorchForAnyWidth) {
  for (const int64_t width : {5, 16, 47, 128, 777}) {
    EXPECT_TRUE(expect_as_libtorch(
        layer_norm, {at::randn({3, 50, width}), at::randn({width}), at::randn({width})}, 3e-5));
  }
  Tensors inputs{at::randn({9, 100}), at::randn({100}), at::randn({100})};
  inputs[0][4][99] = kNan;
  expect_nans_as_libtorch(layer_norm, inputs);
}

TEST_P(Layers, LayerNormKeepsTheVarianceOfValuesFarFromZero) {
  const Tensor x = at::randn({9, 100}).add(1e4);
  const Tensor one = at::full({100}, 1.0);
  expect_close(layer_norm({x, one, one})[2],
               x.to(at::kDouble).var(1, false, true).add(1e-5).rsqrt().to(at::kFloat), 1e-4);
}

TEST_P(Layers, PoolingPicksLibTorchsPixelsAmongTiesAndNans) {
  const Tensor images =
      at::randint(0, 3, {3, 32, 9, 12}, at::kFloat).contiguous(at::MemoryFormat::ChannelsLast);
  for (const Layer& layer :
       {pooling({2}, {}), pooling({3, 2}, {1, 3}), pooling({9}, {1}), pooling({3}, {2}, 1)}) {
    expect_as_libtorch(layer, {images}, 1e-6);
  }
  images[1][5].fill_(-kInfinity);
  images[2][7][2].fill_(kNan);
  expect_nans_as_libtorch(pooling({2}, {}), {images});
  const auto places = [&] { return pooling({2}, {})({images})[1]; };
  EXPECT_TRUE(places().equal(by_libtorch(places)));
}

Tensors adam_steps(bool decoupled) {
  at::manual_seed(3);
  const Tensors values{at::randn({70001}), at::randn({3, 5})};
  const Tensors firsts{values[0].mul(0), values[1].mul(0)};
  const Tensors seconds{values[0].mul(0), values[1].mul(0)};
  for (int step = 1; step <= 30; ++step) {
    const Tensors gradients{at::randn({70001}), at::randn({3, 5}).mul(1e-7)};
    const Tensors numbers{at::full({}, step, at::kFloat), at::full({}, step + 5, at::kFloat)};
    const auto update = decoupled ? at::_ops::_fused_adamw_::call : at::_ops::_fused_adam_::call;
    update(values, gradients, firsts, seconds, {}, numbers, 0.01, 0.9, 0.99, 0.1, 1e-8, false,
           false, {}, {});
  }
  return {values[0], values[1], firsts[0], firsts[1], seconds[0], seconds[1]};
}

TEST_P(Layers, AdamAndAdamWMatchLibTorchAndLeaveDenormalsOn) {
  for (const bool decoupled : {false, true}) {
    const Tensors ours = adam_steps(decoupled);
    const Tensors theirs = by_libtorch([&] { return adam_steps(decoupled); });
    EXPECT_FALSE(ours[0].equal(theirs[0]));
    for (size_t i = 0; i < ours.size(); ++i) expect_close(ours[i], theirs[i], 3e-6);
  }
  EXPECT_GT(at::full({1}, 1e-30).mul(1e-10).item<float>(), 0);
}

TEST_P(Layers, AllRoundAlikeOnAnyThreads) {
  const Tensors heads = at::randn({3, 2, 4, 70, 24}).unbind();
  const Tensors rows{at::randn({700, 77}), at::randn({77}), at::randn({77})};
  expect_the_same_on_any_threads([&] {
    return at::cat({flattened(outputs_and_gradients(attention(true), heads)),
                    flattened(outputs_and_gradients(gelu, {rows[0]})),
                    flattened(adam_steps(true))});
  });
  expect_the_same_on_any_threads([&] { return outputs_and_gradients(layer_norm, rows)[3]; });
}

INSTANTIATE_TEST_SUITE_P(Own, Layers, testing::ValuesIn(own_choices()));

}  // namespace
}  // namespace cpu
