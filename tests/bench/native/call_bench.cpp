// Times the packed cnn on one image, in turns with its bare forward pass: call_bench FOLDER
// Both run in this process, and so on the same kernels. It prints their medians in microseconds.
#include <ATen/ops/conv2d.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/max_pool2d.h>
#include <c10/core/GradMode.h>

#include <chrono>
#include <dshost/infer.hpp>
#include <iostream>

#include "weights.hpp"

namespace {

constexpr int kCalls = 5000;

struct Cnn {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> biases;

  [[nodiscard]] at::Tensor forward(at::Tensor x) const {
    const c10::NoGradGuard no_gradients;
    x = x.to(at::MemoryFormat::ChannelsLast);
    for (const int i : {0, 1})
      x = at::max_pool2d(at::conv2d(x, weights[i], biases[i], 1, 1), 2).relu();
    x = at::linear(x.flatten(1), weights[2], biases[2]).relu_();
    return at::linear(x, weights[3], biases[3]);
  }
};

template <class Call>
double microseconds_of(const Call& call) {
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

int main(int /*count*/, char** words) try {
  const dshost::Predictor model(words[1], {"threads=1"});
  Cnn cnn;
  const auto weights = read_weights(words[1]);
  for (const std::string layer : {"conv1", "conv2", "fc1", "fc2"}) {
    cnn.weights.push_back(weights.at(layer + ".weight"));
    cnn.biases.push_back(weights.at(layer + ".bias"));
  }
  std::vector<float> pixels(size_t{28} * 28);
  for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = static_cast<float>(i % 17) / 8 - 1;
  const at::Tensor image = at::from_blob(pixels.data(), {1, 1, 28, 28}).clone();

  std::vector<double> bare;
  std::vector<double> packed;
  for (int call = 0; call < kCalls; ++call) {
    float expected = 0;
    float found = 0;
    bare.push_back(
        microseconds_of([&] { expected = *cnn.forward(image).const_data_ptr<float>(); }));
    packed.push_back(microseconds_of([&] {
      const dshost::Prediction answer = model.predict_tensors({{"image", pixels, {1, 1, 28, 28}}});
      found = answer.values<float>("logits")[0];
    }));
    if (found != expected) throw std::runtime_error("the two give different logits");
  }
  std::cout << median(bare) << ' ' << median(packed) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
