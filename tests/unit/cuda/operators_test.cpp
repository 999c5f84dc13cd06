// The fused operators against LibTorch's. The GPU also gets the sizes of GPT-2.
#include <ATen/Parallel.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>

#include <cstdlib>
#include <dshost/sdk/fused.hpp>
#include <iostream>

#include "comparison.hpp"

namespace {

namespace fused = dshost::fused;
using Shape = std::vector<int64_t>;
using Shapes = std::vector<Shape>;

constexpr int64_t kIgnored = -100;

Shapes with_large(Shapes shapes, const Shapes& large) {
  if (on_gpu()) shapes.insert(shapes.end(), large.begin(), large.end());
  return shapes;
}

void call(const char* name, torch::jit::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
}

class Fused : public testing::Test {
  void SetUp() override {
    if (on_gpu() && !at::hasCUDA()) GTEST_SKIP() << "no GPU";
    // This also fills new tensors with NaN, which shows any element that a kernel leaves out.
    setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/true);
    at::manual_seed(1);
    // Waking more threads for such small tensors takes longer than the tests do.
    at::set_num_threads(1);
  }
};

class EachType : public Fused, public testing::WithParamInterface<at::ScalarType> {
 protected:
  const at::ScalarType type = GetParam();
};

INSTANTIATE_TEST_SUITE_P(Fused, EachType, testing::Values(at::kFloat, at::kBFloat16, at::kHalf),
                         [](const auto& info) { return c10::toString(info.param); });

// LibTorch's own gelu and add would show as a second call, of the `out` form.
TEST_P(EachType, GeluMatches) {
  for (const char* form : {"none", "tanh"}) {
    const Layer layer = [&](const Tensors& x) { return Tensors{at::gelu(x[0], form)}; };
    for (const Shape& shape : with_large({{7}, {3, 4099}}, {{8192, 3072}})) {
      Comparison{layer, {normal(shape, type, 3)}, {"aten::gelu", "aten::gelu_backward"}}.check();
    }
    Comparison{layer, {misaligned(normal({4099}, type))}}.check();
    Comparison{layer, {normal({9, 5}, type).t()}}.check();
  }
}

TEST_P(EachType, AnAddOfTwoTypesHasLibTorchsBits) {
  for (const Shape& shape : with_large({{1}, {3, 2051}}, {{8, 1024, 768}})) {
    const Tensor wide = normal(shape);
    const Tensor narrow = normal(shape, type);
    const auto sums = [&] {
      return Tensors{wide + narrow, narrow + wide,    misaligned(wide) + narrow,
                     narrow + 2.5,  wide + narrow[0], wide.add(narrow, 2)};
    };
    const Tensors expected = sums();
    const auto operators = gpu::replace_operators(tested_device());
    const Tensors actual = sums();
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_EQ(actual[i].scalar_type(), expected[i].scalar_type()) << i;
      EXPECT_TRUE(actual[i].equal(expected[i])) << i;
    }
    EXPECT_EQ(calls_of([&] { (void)wide.add(narrow); }).count("aten::add"),
              type == at::kFloat ? 2 : 1);
  }
}

TEST_P(EachType, SwigluMatches) {
  const Layer layer = [](const Tensors& x) { return Tensors{fused::swiglu(x[0], x[1])}; };
  for (const Shape& shape : with_large({{5}, {3, 4099}}, {{8192, 2048}})) {
    Comparison{layer,
               {normal(shape, type, 3), misaligned(normal(shape, type))},
               {"dshost::_swiglu", "dshost::_swiglu_backward"}}
        .check();
  }
}

TEST_P(EachType, RotaryPositionsMatch) {
  for (const Shape& shape : with_large({{2, 5, 3, 6}, {2, 3, 37, 128}}, {{8, 1024, 12, 64}})) {
    const Tensor angles = normal({shape[1], shape[3] / 2});
    const Layer layer = [&](const Tensors& x) {
      return Tensors{fused::rotate(x[0], angles.cos(), angles.sin())};
    };
    const Comparison comparison{layer, {normal(shape, type)}};
    comparison.check();
    const auto operators = gpu::replace_operators(tested_device());
    EXPECT_EQ(calls_of([&] { comparison.run(false); }).count("dshost::_rotate"), 2);
  }
}

const std::vector<std::string> kNormCalls = {"dshost::_add_norm", "dshost::_add_norm_backward"};

Shapes norm_shapes() {
  return with_large({{1, 12}, {3, 7, 132}, {5, 772}, {3, 4096}, {2051, 8}}, {{8, 1024, 768}});
}

TEST_P(EachType, AtensNormsMatch) {
  const Layer layer_norm = [](const Tensors& x) {
    return Tensors{at::layer_norm(x[0], x[0].size(-1), x[1], x[2])};
  };
  const Layer rms_norm = [](const Tensors& x) {
    return Tensors{at::rms_norm(x[0], x[0].size(-1), x[1])};
  };
  for (const Shape& shape : norm_shapes()) {
    const Tensor input = normal(shape, type) + 3;
    const Tensor gain = misaligned(normal(shape.back(), type));
    Comparison{layer_norm, {input, gain, normal(shape.back(), type)}, kNormCalls}.check();
    Comparison{rms_norm, {input, gain}, kNormCalls}.check();
  }
  for (const int64_t width : {7, 4100}) {
    const Tensors inputs = {normal({3, width}, type), normal(width, type), normal(width, type)};
    Comparison{layer_norm, inputs, {"aten::native_layer_norm"}}.check();
  }
}

TEST_P(EachType, RmsNormKeepsLibTorchsDefaultEpsilon) {
  const Tensor input = normal({3, 16}, type, 1e-3);
  const Tensor gain = normal(16, type);
  const Tensor expected = at::rms_norm(input, 16, gain);
  const auto operators = gpu::replace_operators(tested_device());
  expect_close(at::rms_norm(input, 16, gain), expected.to(at::kDouble), tolerance_of(type));
}

// The inputs are the stream, the gain, the bias and perhaps the branch.
Layer residual_norm(bool centred) {
  return [=](const Tensors& x) {
    const Tensor branch = x.size() > 3 ? x[3] : Tensor();
    const auto [sum, normed] = centred ? fused::add_layer_norm(x[0], branch, x[1], x[2], 1e-2)
                                       : fused::add_rms_norm(x[0], branch, x[1], 1e-2);
    return Tensors{sum, normed};
  };
}

TEST_P(EachType, AResidualAddWithANormMatches) {
  for (const bool centred : {true, false}) {
    for (const Shape& shape : norm_shapes()) {
      Comparison comparison{residual_norm(centred),
                            {normal(shape), normal(shape.back()), normal(shape.back())},
                            kNormCalls,
                            type};
      comparison.same_types = false;
      comparison.check();
      comparison.inputs.push_back(normal(shape, type));
      comparison.check();
    }
    const Shape shape = {5, 132};
    Comparison{residual_norm(centred),
               {normal(shape, type), normal(132, type), normal(132, type), normal(shape, type)},
               kNormCalls}
        .check();
  }
  const auto operators = gpu::replace_operators(tested_device());
  const Autocast autocast(type);
  const Tensors outputs = residual_norm(true)({normal({2, 8}), normal(8), normal(8)});
  EXPECT_EQ(outputs[0].scalar_type(), at::kFloat);
  EXPECT_EQ(outputs[1].scalar_type(), type);
}

// Rows, inputs and outputs.
Shapes linear_shapes() {
  return with_large({{3, 5, 7}, {300, 8, 72}, {1100, 3, 37}, {2100, 4, 16}}, {{8192, 768, 3072}});
}

TEST_P(EachType, AtensLinearLayersMatch) {
  for (const Shape& shape : linear_shapes()) {
    const Tensor input = normal({1, shape[0], shape[1]});
    const Tensor weight = normal({shape[2], shape[1]}, at::kFloat, 0.1);
    const Tensor bias = normal(shape[2]);
    const Layer linear = [](const Tensors& x) {
      return Tensors{at::linear(x[0], x[1], x.size() > 2 ? x[2] : Tensor()).mul_(2)};
    };
    Comparison{linear, {input, weight, bias}, {"dshost::_column_sum"}, type}.check();
    Comparison{linear, {input, weight}, {}, type}.check();
    Comparison{linear, {input.to(type), weight.to(type), bias.to(type)}, {"dshost::_column_sum"}}
        .check();
    Comparison{linear, {input[0][0], weight, bias}, {}, type}.check();
    if (type == at::kFloat) continue;
    const Tensors inputs = {bias, input[0], weight.t().contiguous()};
    Comparison{[](const Tensors& x) { return Tensors{at::addmm(x[0], x[1], x[2])}; },
               inputs,
               {"dshost::_column_sum"},
               type}
        .check();
    Comparison{[](const Tensors& x) { return Tensors{at::addmm(x[0], x[1], x[2], 2, 3)}; },
               inputs,
               {},
               type}
        .check();
  }
}

TEST_P(EachType, ALinearLayerWithGeluMatches) {
  for (const Shape& shape : linear_shapes()) {
    for (const auto layout : {fused::Layout::kOutIn, fused::Layout::kInOut}) {
      const Tensor weight = normal({shape[2], shape[1]}, at::kFloat, 0.1);
      for (const char* form : {"none", "tanh"}) {
        Comparison{
            [&](const Tensors& x) {
              return Tensors{fused::linear_gelu(x[0], x[1], x[2], layout, form)};
            },
            {normal({1, shape[0], shape[1]}),
             layout == fused::Layout::kOutIn ? weight : weight.t().contiguous(), normal(shape[2])},
            {"dshost::_gelu_backward_and_sum"},
            type}
            .check();
      }
    }
  }
}

TEST_F(Fused, ProductsReadTheCopiesUntilAWeightChanges) {
  const auto operators = gpu::replace_operators(tested_device());
  const Tensor input = normal({4, 8}, at::kBFloat16);
  const Tensor weight = normal({16, 8}).requires_grad_();
  const Tensor bias = normal(16).requires_grad_();
  // These break the promise, which shows whose numbers were read.
  const Tensors copies = {normal({16, 8}, at::kBFloat16), normal(16, at::kBFloat16)};
  const auto output = [&] { return Autocast(at::kBFloat16), at::linear(input, weight, bias); };
  const Tensor own = output();
  call("dshost::use_copies", {Tensors{weight, bias}, copies});
  EXPECT_TRUE(output().equal(at::linear(input, copies[0], copies[1])));
  EXPECT_EQ(calls_of(output).count("aten::_to_copy"), 0);
  const Tensor through_an_alias =
      (Autocast(at::kBFloat16), at::linear(input, weight.detach(), bias));
  EXPECT_TRUE(through_an_alias.equal(output()));
  call("dshost::use_copies", {Tensors{}, Tensors{}});
  EXPECT_TRUE(output().equal(own));
  call("dshost::use_copies", {Tensors{weight, bias}, copies});
  weight.detach().mul_(1);
  bias.detach().mul_(1);
  EXPECT_TRUE(output().equal(own));
}

// Token 0 is so frequent that its rows are summed in many pieces.
Tensor skewed_tokens(const Shape& shape, int64_t vocabulary) {
  return (at::rand(shape, at::TensorOptions(tested_device())).pow(4) * vocabulary).to(at::kLong);
}

TEST_P(EachType, ATiedEmbeddingMatches) {
  // Tokens, the vocabulary and the width.
  const Shapes shapes = {{1, 3, 4}, {32, 1, 8}, {33, 1, 8}, {150, 7, 12}, {40, 50, 1028}};
  for (const Shape& shape : with_large(shapes, {{4096, 5003, 768}})) {
    const Tensor tokens = skewed_tokens({2, shape[0]}, shape[1]);
    for (const int64_t padding : {-1, 0}) {
      const Layer layer = [&](const Tensors& x) {
        const auto [rows, table] = fused::tied_embedding(x[0], tokens, padding);
        return Tensors{rows, at::linear(x[1], table)};
      };
      Comparison{
          layer, {normal({shape[1], shape[2]}), normal({5, shape[2]})}, {"dshost::_add_rows"}, type}
          .check();
    }
  }
}

TEST_F(Fused, ATiedEmbeddingAddsToTheOutputLayersGradientInPlace) {
  const auto operators = gpu::replace_operators(tested_device());
  const auto [rows, table] =
      fused::tied_embedding(normal({6, 8}).requires_grad_(), skewed_tokens({40}, 6));
  const Tensor loss = at::linear(rows, table).square().sum();
  const auto calls = calls_of([&] { loss.backward(); });
  EXPECT_EQ(calls.count("dshost::_add_rows"), 1);
  EXPECT_EQ(calls.count("aten::clone"), 0);
}

TEST_F(Fused, ATiedEmbeddingLeavesASharedGradientAlone) {
  const Tensor tokens = skewed_tokens({40}, 6);
  const Layer shares = [&](const Tensors& x) {
    const auto [rows, table] = fused::tied_embedding(x[0], tokens);
    return Tensors{rows, table + x[1]};
  };
  Comparison{shares, {normal({6, 8}), normal({6, 8})}}.check();
  const Layer squares = [&](const Tensors& x) {
    const auto [rows, table] = fused::tied_embedding(x[0], tokens);
    return Tensors{at::linear(rows, table)};
  };
  Comparison{.layer = squares, .inputs = {normal({6, 8})}, .twice = true}.check();
  Comparison{squares, {normal({6, 7})}}.check();
  Comparison{[&](const Tensors& x) { return Tensors{fused::tied_embedding(x[0], tokens).rows}; },
             {normal({6, 8})}}
      .check();
}

Tensor targets_for(const Shape& shape) {
  Tensor targets =
      at::randint(shape[1], shape[0], at::TensorOptions(tested_device()).dtype(at::kLong));
  targets.slice(0, 1, shape[0], 5).fill_(kIgnored);
  targets[0].fill_(shape[1] - 1);
  return targets;
}

TEST_P(EachType, CrossEntropyMatches) {
  const Shapes shapes = {{9, 3}, {64, 10}, {1100, 13}, {9, 1001}, {4, 50257}};
  for (const Shape& shape : with_large(shapes, {{2048, 50257}, {8192, 50304}})) {
    const Tensor targets = targets_for(shape);
    for (const int64_t reduction : {at::Reduction::Sum, at::Reduction::None, at::Reduction::Mean}) {
      // The loss is scaled as in training, or a mean's gradient would underflow in fp16.
      const Layer layer = [&](const Tensors& x) {
        return Tensors{at::cross_entropy_loss(x[0].clone(), targets, {}, reduction, kIgnored) * 64};
      };
      Comparison{layer,
                 {normal(shape, type, 3)},
                 {"dshost::_cross_entropy", "dshost::_cross_entropy_backward"},
                 type}
          .check();
    }
  }
  const Tensor targets = targets_for({9, 11});
  for (const double smoothing : {0.0, 0.1}) {
    const Layer layer = [&](const Tensors& x) {
      return Tensors{
          at::cross_entropy_loss(x[0], targets, {}, at::Reduction::Mean, kIgnored, smoothing)};
    };
    Comparison{layer, {misaligned(normal({9, 11}, type))}}.check();
    Comparison{layer, {normal({9, 11}, type)}, {}, type}.check();
  }
}

TEST_F(Fused, CrossEntropyTakesMaskedClassesAndBatchesWithoutLabels) {
  const Tensor targets = targets_for({3, 600}).fill_(599);
  const Tensor logits = normal({3, 600});
  logits.narrow(1, 0, 500).fill_(-INFINITY);
  Comparison{[&](const Tensors& x) { return Tensors{at::cross_entropy_loss(x[0], targets)}; },
             {logits}}
      .check();

  const auto operators = gpu::replace_operators(tested_device());
  const Tensor loss = at::cross_entropy_loss(logits.requires_grad_(), targets.fill_(kIgnored));
  loss.backward();
  EXPECT_TRUE(loss.isnan().item<bool>());
  EXPECT_TRUE(logits.grad().eq(0).all().item<bool>());
}

TEST_F(Fused, TheGradientOverwritesOnlyLogitsThatNothingElseCanSee) {
  const auto operators = gpu::replace_operators(tested_device());
  const Tensor source = normal({2, 3, 40}).requires_grad_();
  const Tensor targets = targets_for({6, 40});
  using Keep = std::function<Tensor(const Tensor& base, const Tensor& view)>;
  const auto overwrites = [&](const Keep& keep, bool retain) {
    Tensor base = at::linear(source, normal({40, 40}));
    Tensor view = base.flatten(0, 1);
    const void* address = view.data_ptr();
    bool same = false;
    view.register_hook([&](const Tensor& gradient) { same = gradient.data_ptr() == address; });
    const Tensor loss = at::cross_entropy_loss(view, targets);
    const Tensor kept = keep(base, view);
    base.reset();
    view.reset();
    loss.backward({}, retain);
    return same;
  };
  const Keep nothing = [](const Tensor&, const Tensor&) { return Tensor(); };
  EXPECT_TRUE(overwrites(nothing, false));
  EXPECT_FALSE(overwrites(nothing, true));
  EXPECT_FALSE(overwrites([](const Tensor& base, const Tensor&) { return base; }, false));
  EXPECT_FALSE(overwrites([](const Tensor&, const Tensor& view) { return view; }, false));
  EXPECT_FALSE(overwrites([](const Tensor& base, const Tensor&) { return base.detach(); }, false));
}

// In a process of its own, because a failed assertion ends all work on a GPU.
TEST_F(Fused, ATargetOutOfRangeFailsLoudly) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto attempt = [](int64_t target) {
    const auto operators = gpu::replace_operators(tested_device());
    try {
      at::cross_entropy_loss(normal({3, 10}), targets_for({3, 10}).fill_(target)).item();
    } catch (const std::exception& error) {
      std::cerr << error.what();
      std::_Exit(1);
    }
  };
  EXPECT_DEATH(attempt(10), "out of bounds");
  EXPECT_DEATH(attempt(-1), "out of bounds");
}

TEST_F(Fused, GradientsCanBeDifferentiatedAgain) {
  const auto check = [](const Layer& layer, const Tensors& inputs, const char* name) {
    Comparison{.layer = layer, .inputs = inputs, .calls = {name}, .twice = true}.check();
  };
  for (const bool centred : {true, false}) {
    const Layer normed = [&](const Tensors& x) {
      return Tensors{residual_norm(centred)({x[0], x[1], Tensor(), x[2]})[1]};
    };
    check(normed, {normal({3, 12}), normal(12), normal({3, 12})}, "dshost::_add_norm");
  }
  check([](const Tensors& x) { return Tensors{fused::linear_gelu(x[0], x[1], x[2])}; },
        {normal({2, 3, 5}), normal({7, 5}), normal(7)}, "dshost::linear");
  check([](const Tensors& x) { return Tensors{fused::swiglu(x[0], x[1])}; },
        {normal({3, 5}), normal({3, 5})}, "dshost::_swiglu");
  const Tensor targets = targets_for({7, 5});
  check([&](const Tensors& x) { return Tensors{at::cross_entropy_loss(x[0], targets)}; },
        {normal({7, 5})}, "dshost::_cross_entropy");
}

// More than one launch takes, with an empty one among them.
Tensors many_arrays() {
  Tensors arrays = {normal(0), normal(8192 * 2 + 5), normal(2048)};
  for (int64_t size = 1; size < 200; ++size) arrays.push_back(normal(size));
  if (on_gpu()) arrays.push_back(normal({50304, 768}));
  return arrays;
}

Tensors each(const Tensors& tensors, const std::function<Tensor(const Tensor&)>& change) {
  Tensors changed;
  for (const Tensor& tensor : tensors) changed.push_back(change(tensor));
  return changed;
}

Tensor scalar(double value) { return at::full({}, value, at::TensorOptions(tested_device())); }

TEST_F(Fused, SumOfSquaresMatchesAtAnyAlignment) {
  const auto operators = gpu::replace_operators(tested_device());
  const auto sum = [](const Tensors& gradients) {
    const Tensor squares = scalar(5).to(at::kDouble);
    call("dshost::sum_squares", {gradients, squares});
    return squares.item<double>();
  };
  // Their squares are too large for fp32.
  const Tensors gradients = each(many_arrays(), [](const Tensor& x) { return x * 1e25; });
  double expected = 0;
  for (const Tensor& gradient : gradients)
    expected += gradient.to(at::kDouble).square().sum().item<double>();
  EXPECT_NEAR(sum(gradients), expected, expected * 1e-12);
  EXPECT_EQ(sum(each(gradients, misaligned)), sum(gradients));
  EXPECT_EQ(sum({}), 0);
  EXPECT_THROW(sum({normal(3, at::kHalf)}), c10::Error);
}

struct AdamState {
  Tensors values;
  Tensors firsts;
  Tensors seconds;
  Tensors copies;

  [[nodiscard]] AdamState changed(const std::function<Tensor(const Tensor&)>& change) const {
    return {each(values, change), each(firsts, change), each(seconds, change),
            each(copies, change)};
  }

  [[nodiscard]] Tensor flat(Tensors AdamState::* part) const {
    return at::cat(each(this->*part, [](const Tensor& x) { return x.flatten(); }));
  }
};

TEST_P(EachType, AdamFollowsLibTorchsRuleAtAnyAlignment) {
  const auto operators = gpu::replace_operators(tested_device());
  for (const bool decoupled : {true, false}) {
    AdamState state{
        .values = many_arrays(),
        .firsts = many_arrays(),
        .seconds = each(many_arrays(), [](const Tensor& x) { return x.square() + 0.01; })};
    if (type != at::kFloat)
      state.copies = each(state.values, [&](const Tensor& x) { return normal(x.sizes(), type); });
    const Tensors gradients = many_arrays();
    Tensors numbers;
    for (size_t i = 0; i < gradients.size(); ++i)
      numbers.push_back(scalar(1.0 + static_cast<double>(i % 7)));
    const AdamState before = state.changed([](const Tensor& x) { return x.clone(); });
    const AdamState shifted = state.changed(misaligned);
    const AdamState expected = state.changed([](const Tensor& x) { return x.to(at::kDouble); });
    const auto update = [&](const AdamState& of, double skip) {
      call("dshost::adam_",
           {of.values, gradients, of.firsts, of.seconds, of.copies, numbers, scalar(0.25),
            scalar(0.3), scalar(0.7), scalar(skip), 0.9, 0.999, 1e-3, 0.1, decoupled});
    };

    update(state, 1);
    for (const auto part : {&AdamState::values, &AdamState::firsts, &AdamState::seconds}) {
      EXPECT_TRUE(state.flat(part).equal(before.flat(part)));
    }
    update(state, 0);
    update(shifted, 0);
    const Tensors scaled =
        each(gradients, [](const Tensor& x) { return (x * 0.3 * 0.7).to(at::kDouble); });
    if (decoupled) {
      at::_fused_adamw_(expected.values, scaled, expected.firsts, expected.seconds, {}, numbers,
                        0.25, 0.9, 0.999, 0.1, 1e-3, false, false);
    } else {
      at::_fused_adam_(expected.values, scaled, expected.firsts, expected.seconds, {}, numbers,
                       0.25, 0.9, 0.999, 0.1, 1e-3, false, false);
    }
    for (const auto part : {&AdamState::values, &AdamState::firsts, &AdamState::seconds}) {
      expect_close(state.flat(part), expected.flat(part), 1e-6);
      EXPECT_TRUE(state.flat(part).equal(shifted.flat(part)));
    }
    if (type == at::kFloat) continue;
    EXPECT_TRUE(state.flat(&AdamState::copies).equal(state.flat(&AdamState::values).to(type)));
    EXPECT_TRUE(state.flat(&AdamState::copies).equal(shifted.flat(&AdamState::copies)));
  }
}

}  // namespace
