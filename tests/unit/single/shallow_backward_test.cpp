#include "plugins/strategy/single/shallow_backward.hpp"

#include <ATen/ops/full.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <dshost/sdk/gradients.hpp>

namespace single {
namespace {

at::Tensor parameter(float value, at::IntArrayRef shape = {}, at::ScalarType type = at::kFloat) {
  return at::full(shape, value, type).requires_grad_();
}

void run(const at::Tensor& loss, float seed) {
  ASSERT_TRUE(is_shallow(loss));
  run_shallow_backward(loss, at::full(loss.sizes(), seed, loss.scalar_type()));
}

TEST(ShallowBackward, AddsToGradientsOfEachParametersShapeAndType) {
  const at::Tensor wide = parameter(3, {4}, at::kDouble);
  const at::Tensor broadcast = parameter(5, {1});
  run(wide.mul(broadcast), 2);
  run(wide.mul(broadcast), 1);
  EXPECT_TRUE(wide.grad().equal(at::full({4}, 15, at::kDouble)));
  EXPECT_EQ(broadcast.grad().scalar_type(), at::kFloat);
  EXPECT_TRUE(broadcast.grad().equal(at::full({1}, 36, at::kFloat)));
  EXPECT_FALSE(wide.grad().requires_grad());
}

TEST(ShallowBackward, PassesOverConstantsAndTellsWhoWaitsForAGradient) {
  const at::Tensor weight = parameter(3);
  std::vector<float> seen;
  dshost::on_gradient(weight, [&] { seen.push_back(weight.grad().item<float>()); });
  run(at::full({}, 7.0F).mul(weight), 2);
  EXPECT_EQ(seen, std::vector<float>{14});
}

TEST(ShallowBackward, FreesWhatTheNodeSaved) {
  const at::Tensor loss = parameter(3).mul(parameter(5));
  run(loss, 1);
  EXPECT_THROW(run(loss, 1), c10::Error);
}

TEST(ShallowBackward, LeavesTheEngineAnyOtherGraph) {
  const at::Tensor weight = parameter(3);
  EXPECT_FALSE(is_shallow(weight));
  EXPECT_FALSE(is_shallow(weight.exp().exp()));
  EXPECT_FALSE(is_shallow(weight.mul(weight)));
  EXPECT_FALSE(is_shallow(parameter(3, {2}).unbind().front()));
  EXPECT_FALSE(is_shallow(at::full({}, 3.0F, at::kMeta).requires_grad_().neg()));
}

TEST(ShallowBackward, LeavesTheEngineEveryHook) {
  const auto unchanged = [](const at::Tensor& gradient) { return gradient; };
  const at::Tensor weight = parameter(3);
  const at::Tensor hooked = weight.exp();
  hooked.register_hook(unchanged);
  EXPECT_FALSE(is_shallow(hooked));

  const at::Tensor retained = weight.exp();
  retained.retain_grad();
  EXPECT_FALSE(is_shallow(retained));

  const at::Tensor followed = weight.exp();
  followed.grad_fn()->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [](const auto& outputs, const auto& /*inputs*/) { return outputs; }));
  EXPECT_FALSE(is_shallow(followed));

  struct PreHook : torch::autograd::FunctionPreHook {
    std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& given) override {
      return given;
    }
  };
  const at::Tensor preceded = weight.exp();
  preceded.grad_fn()->add_pre_hook(std::make_unique<PreHook>());
  EXPECT_FALSE(is_shallow(preceded));

  const at::Tensor plain = weight.exp();
  EXPECT_TRUE(is_shallow(plain));
  weight.register_hook(unchanged);
  EXPECT_FALSE(is_shallow(plain));
}

}  // namespace
}  // namespace single
