// The model that `dshost check` trains: tiny, with data of its own, and with each kind of weight
// that a strategy or an optimizer could get wrong.
#include <torch/nn/modules/linear.h>

#include <dshost/sdk/builder.hpp>

namespace {

using dshost::Split;
using torch::nn::Linear;

// The last step of an epoch of 43 in steps of 14 has one sample, so a second rank has none.
constexpr int64_t kTrainingSamples = 43;
constexpr int64_t kOtherSamples = 11;
constexpr int64_t kInputs = 8;
constexpr int64_t kWidth = 15;  // odd, so that ranks cannot share it evenly
constexpr int64_t kClasses = 4;

// It fills the model's table itself, since it must take any data plugin's tensors, by any names.
class Subject : public dshost::Data {
 public:
  explicit Subject(dshost::Host host) : Data(host), plain_(host.option<bool>("plain")) {}

  int64_t open(Split split) override {
    return split == Split::kTrain ? kTrainingSamples : kOtherSamples;
  }

  void load(const dshost::BatchRequest& request) override {
    auto* value = static_cast<float*>(request.allocate("x", "F32", {request.size(), kInputs}));
    for (const int64_t key : request.keys()) {
      for (int64_t column = 0; column < kInputs; ++column) {
        const uint64_t bits =
            dsh_mix(static_cast<uint64_t>(request.split()), key * kInputs + column);
        *value++ = static_cast<float>(bits & 0xff) / 64 - 2;
      }
    }
  }

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_model kTable{
        .size = DSH_MODEL_SIZE, .build = forward<&Subject::build>, .step = forward<&Subject::step>};
    return id == DSH_MODEL ? &kTable : Data::find_interface(id);
  }

 private:
  void build(const dsh_builder* table, dsh_model_traits* /*traits*/) {
    dshost::Builder builder(host(), *table);
    input_ = builder.add("input", Linear(kInputs, kWidth), {.decay = dshost::Decay::kMatricesOnly});
    builder.add("tied", input_, {.decay = dshost::Decay::kMatricesOnly});
    first_ = builder.unit("first", [] { return Linear(kWidth, kWidth); });
    second_ = builder.unit("second", [] { return Linear(kWidth, kClasses); });
    builder.add("unused", Linear(2, 2));
    rare_ = builder.add_parameter("rare", torch::randn(kWidth, at::requires_grad()));
    frozen_ = builder.add_parameter("frozen", torch::rand(kWidth) + 1);
    mean_ = builder.add_buffer("mean", torch::zeros(kWidth));
  }

  void step(const dsh_step* table) {
    const dshost::Step step(host(), *table);
    const at::Tensor x = features(*table);
    at::Tensor h = (input_(x) + input_(x.flip(1)) / 2).tanh() * frozen_;
    // In a step, some ranks use this weight, or none does.
    for (int64_t row = 0; row < step.size(); ++row) {
      if (step.keys()[row] % 29 != 0) continue;
      h = h + at::arange(step.size(), h.device()).eq(row).unsqueeze(1) * rare_;
    }
    if (!plain_) {
      if (step.training()) mean_.lerp_(h.detach().mean(0).to(at::kFloat), 0.1);
      h = at::dropout(h - mean_, 0.1, step.training());
    }
    const at::Tensor logits = step.run(second_, step.run(first_, h).tanh());
    const at::Tensor labels = x.narrow(1, 0, kClasses).argmax(1);
    step.loss(at::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum), step.size());
    step.metric("accuracy", logits.argmax(1).eq(labels).sum(), step.size());
  }

  // A bounded row a sample, which changes with any value in the batch.
  at::Tensor features(const dsh_step& batch) const {
    const auto rows = static_cast<int64_t>(batch.sample_count);
    at::Tensor sum = mean_.new_zeros({rows, kInputs});
    for (uint64_t i = 0; i < batch.tensor_count; ++i) {
      at::Tensor values = dshost::borrow(batch.tensors[i]).to(at::kFloat).nan_to_num().reshape(-1);
      const int64_t block = rows * kInputs;
      const int64_t folds = (values.numel() + block - 1) / block;
      values = at::constant_pad_nd(values, {0, folds * block - values.numel()});
      sum = sum + values.view({rows, folds, kInputs}).sin().sum(1);
    }
    return sum.sin();
  }

  bool plain_;
  Linear input_{nullptr};
  dshost::Unit<Linear> first_{0, nullptr};
  dshost::Unit<Linear> second_{0, nullptr};
  at::Tensor rare_;
  at::Tensor frozen_;
  at::Tensor mean_;
};

}  // namespace

DSHOST_PLUGIN(Subject, {
  "name": "check-subject", "kind": "model", "help": "What `dshost check` trains",
  "options": [
    {"name": "plain", "type": "bool", "default": false,
     "help": "Leave out dropout and the running mean, which depend on how a step is split"}
  ],
  "defaults": {"batch-size": 4, "optim.lr": 0.01}
});
