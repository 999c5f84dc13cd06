// Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) with a perceptron or a small convolutional
// network.
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include <dshost/sdk/data_files.hpp>
#include <dshost/sdk/model.hpp>

#include "idx_file.hpp"

namespace {

using dshost::Split;
using namespace fashion_mnist;
namespace nn = torch::nn;

constexpr int64_t kCacheLine = 64;

// Of the training images, in pixel values.
constexpr float kMean = 0.2860F * 255;
constexpr float kDeviation = 0.3530F * 255;

class FashionMnist : public dshost::Model {
 public:
  explicit FashionMnist(dshost::Host host)
      : Model(host),
        convolutional_(host.option<std::string>("arch") == "cnn"),
        dropout_(host.option<std::optional<double>>("dropout").value_or(convolutional_ ? 0.3 : 0)) {
    promise(DSH_PROMISE_REPLAYABLE);
  }

  int64_t open(Split split) override {
    Examples& examples = examples_of(split);
    if (examples.labels.empty()) {
      examples = read_examples(host().option<std::string>("data"),
                               split == Split::kTrain ? "train" : "t10k");
      for (const auto& file : examples.files) dshost::add_data_file(host(), file);
    }
    return static_cast<int64_t>(examples.labels.size());
  }

  // Images stay bytes until they are needed: a quarter of the memory, and of its traffic.
  void load(const dshost::BatchRequest& request) override {
    const Examples& examples = examples_of(request.split());
    const int64_t count = request.size();
    auto* images = static_cast<float*>(request.allocate("image", "F32", {count, 1, kSide, kSide}));
    auto* labels = static_cast<int64_t*>(request.allocate("label", "I64", {count}));
    // Shuffled images are far apart, and waiting for each in turn costs more than converting it.
    for (const int64_t key : request.keys()) {
      for (int64_t i = 0; i < kPixels; i += kCacheLine)
        __builtin_prefetch(&examples.pixels[key * kPixels + i]);
    }
    for (const int64_t key : request.keys()) {
      normalise(&examples.pixels[key * kPixels], images);
      images += kPixels;
      *labels++ = examples.labels[key];
    }
  }

  void build(dshost::Builder& builder) override {
    if (convolutional_) {
      conv1_ = builder.add("conv1", nn::Conv2d(nn::Conv2dOptions(1, 32, 3).padding(1)));
      conv2_ = builder.add("conv2", nn::Conv2d(nn::Conv2dOptions(32, 64, 3).padding(1)));
    }
    const std::vector<int64_t> widths =
        convolutional_ ? std::vector<int64_t>{int64_t{64} * 7 * 7, 128, kClasses}
                       : std::vector<int64_t>{kPixels, 256, 128, kClasses};
    for (size_t i = 1; i < widths.size(); ++i) {
      dense_.push_back(builder.add("fc" + std::to_string(i), nn::Linear(widths[i - 1], widths[i])));
    }
  }

  void step(const dshost::Step& step) override {
    const at::Tensor logits = classify(step["image"], step.training());
    // A program that calls the packed model has no labels.
    const bool has_labels = step.split() != Split::kPredict;
    if (has_labels) {
      step.loss(at::cross_entropy_loss(logits, step["label"], {}, at::Reduction::Sum), step.size());
    }
    if (step.training()) return;

    const at::Tensor predicted = logits.argmax(1);
    if (has_labels) step.metric("accuracy", predicted.eq(step["label"]).sum(), step.size());
    step.output("label", predicted);
    step.output("logits", logits);
  }

 private:
  static void normalise(const uint8_t* __restrict pixels, float* __restrict values) {
    for (int64_t i = 0; i < kPixels; ++i) {
      values[i] = (static_cast<float>(pixels[i]) - kMean) * (1 / kDeviation);
    }
  }

  Examples& examples_of(Split split) { return split == Split::kTrain ? train_ : test_; }

  at::Tensor classify(at::Tensor x, bool training) {
    if (convolutional_) {
      // Channels last is the layout in which convolution and pooling are fastest.
      x = at::max_pool2d(conv1_(x.to(at::MemoryFormat::ChannelsLast)), 2).relu();
      x = at::dropout(at::max_pool2d(conv2_(x), 2).relu(), dropout_, training);
    }
    x = x.flatten(1);
    for (size_t i = 0; i + 1 < dense_.size(); ++i) {
      x = at::dropout(dense_[i](x).relu_(), dropout_, training);
    }
    return dense_.back()(x);
  }

  bool convolutional_;
  double dropout_;
  Examples train_;
  Examples test_;
  nn::Conv2d conv1_{nullptr};
  nn::Conv2d conv2_{nullptr};
  std::vector<nn::Linear> dense_;
};

}  // namespace

DSHOST_PLUGIN(FashionMnist, {
  "name": "fashion_mnist", "kind": "model",
  "help": "Classifies Fashion-MNIST; validation, test and predict use the 10,000 test images",
  "options": [
    {"name": "arch", "type": "choice", "choices": ["mlp", "cnn"], "default": "mlp",
     "help": "mlp is 784-256-128-10; cnn is two convolutions and two linear layers"},
    {"name": "dropout", "type": "float", "min": 0, "max": 0.99,
     "help": "The dropout probability; by default 0 for the mlp and 0.3 for the cnn"},
    {"name": "data", "type": "path", "default": "/usr/share/datasets/fashion-mnist",
     "help": "The folder with the data set's four IDX files, gzipped or not"}
  ],
  "defaults": {"batch-size": 64, "max-epochs": 8, "optim.lr": 0.002, "sched.name": "cosine"}
});
