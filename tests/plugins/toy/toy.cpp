// A small classifier with made-up data, and a switch for each case that a trainer must get right.
// tests/e2e/twins.py holds the same network in PyTorch.
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include <dshost/sdk/sync_batch_norm.hpp>
#include <fstream>
#include <limits>

#include "faults.hpp"

namespace {

using dshost::Split;
namespace nn = torch::nn;

constexpr int64_t kInputs = 8;
constexpr int64_t kWidth = 16;
constexpr int64_t kClasses = 4;
constexpr int64_t kIgnored = -100;

class Toy : public dshost::Model {
 public:
  explicit Toy(dshost::Host host)
      : Model(host),
        dropout_(host.option<double>("dropout")),
        extras_(host.option<bool>("extras")),
        carries_(host.option<bool>("carry")),
        sums_(host.option<bool>("sum")),
        poisoned_(host.option<std::optional<int64_t>>("poison")),
        outlier_(host.option<std::optional<int64_t>>("outlier")) {
    if (const auto folder = host.option<std::optional<std::string>>("faults")) {
      faults_.emplace(*folder, run().rank);
    }
    if (!host.option<bool>("trace")) promise(DSH_PROMISE_LATE_CHECKS);
    if (host.option<bool>("trace")) {
      trace_.open(std::string(run().directory) + "/keys-" + std::to_string(run().rank),
                  std::ios::app);
    }
    if (!carries_) return;
    on(DSH_EVENT_SAVE, [this, host](const dsh_event& event) {
      put_tensor(dshost::State(host, event, DSH_STATE_PER_RANK), "memory", memory_);
      dshost::State(host, event).attach("vocabulary.txt", "a\nb\n");
    });
    on(DSH_EVENT_LOAD, [this, host](const dsh_event& event) {
      const at::Tensor saved = get_tensor(dshost::State(host, event, DSH_STATE_PER_RANK), "memory");
      if (saved.defined()) memory_.copy_(saved);
    });
  }

  void prepare() override {
    if (trace_.is_open()) std::ofstream(prepared_path(), std::ios::app) << run().rank << '\n';
  }

  int64_t open(Split split) override {
    if (trace_.is_open() && !std::ifstream(prepared_path())) throw std::logic_error("unprepared");
    return host().option<bool>("stream") ? DSH_STREAM : samples_of(split);
  }

  size_t scan(Split split, int64_t& cursor, std::span<int64_t> keys) override {
    size_t count = 0;
    while (count < keys.size() && cursor < samples_of(split)) keys[count++] = cursor++;
    return count;
  }

  // Each input is a whole number of eighths, so that Python can make the very same data.
  dshost::Batch batch(const dshost::BatchRequest& request, const at::Tensor& keys) override {
    const at::Tensor ids = keys.unsqueeze(1) + (request.split() == Split::kTrain ? 0 : 100'000);
    const at::Tensor columns = at::arange(kInputs) + 3;
    const at::Tensor x =
        ((ids + 11) * columns * (ids + columns)).remainder(1009).remainder(17) / 8 - 1;
    return {{"x", x}, {"y", x.narrow(1, 0, kClasses).argmax(1)}};
  }

  void build(dshost::Builder& builder) override {
    const dshost::Decay decay = extras_ ? dshost::Decay::kMatricesOnly : dshost::Decay::kAll;
    input_ = builder.add("input", nn::Linear(kInputs, kWidth), {.decay = decay});
    const auto norm = host().option<std::string>("norm");
    if (norm == "local") local_norm_ = builder.add("norm", nn::BatchNorm1d(kWidth));
    if (norm == "sync") sync_norm_ = builder.add("norm", dshost::SyncBatchNorm(*this, kWidth));
    hidden_ = builder.unit("hidden", [] { return nn::Linear(kWidth, kWidth); }, {.layer = 1});
    if (extras_) {
      builder.add("tied", input_, {.decay = decay});
      builder.add("unused", nn::Linear(2, 2));
      frozen_ = builder.add_parameter("frozen", torch::randn(kWidth));
      rare_ = builder.add_parameter("rare", torch::randn(kWidth, at::requires_grad()));
    }
    output_ = builder.add("output", nn::Linear(kWidth, kClasses),
                          {.rate_scale = extras_ ? 0.5 : 1, .layer = 2});
    if (faults_) faults_->aim_at(input_->weight);
    memory_ = torch::zeros(kWidth, at::Device(run().device));
    traits().flops_per_weight = 6 * kWidth * (kInputs + kWidth + kClasses);
  }

  void step(const dshost::Step& step) override {
    if (trace_.is_open() && step.training() && !step.filler()) {
      for (const int64_t key : step.keys()) {
        trace_ << run().progress->epoch << ' ' << run().progress->step << ' ' << key << '\n';
      }
      trace_.flush();
    }
    if (trace_.is_open() && !step.source().empty() && !step.filler()) {
      std::ofstream sets(std::string(run().directory) + "/sets-" + std::to_string(run().rank),
                         std::ios::app);
      for (const int64_t key : step.keys()) sets << step.source() << ' ' << key << '\n';
    }
    if (faults_ && step.training() && !step.filler()) faults_->strike(run().progress->step + 1);
    const at::Tensor keys =
        at::tensor(at::IntArrayRef(step.keys().data(), step.keys().size()), at::kLong)
            .to(memory_.device());
    const at::Tensor logits = classify(step, keys);
    const at::Tensor labels = step["y"];
    const at::Tensor counted = labels.ne(kIgnored);
    // A masked mean, as people write it: NaN if no label counts.
    at::Tensor losses =
        at::cross_entropy_loss(logits, labels.clamp_min(0), {}, at::Reduction::None);
    if (outlier_ && step.training()) losses = losses * (keys.eq(*outlier_) * 9999 + 1);
    if (sums_) {
      step.loss((losses * counted).sum(), counted.sum());
    } else {
      step.mean_loss((losses * counted).sum() / counted.sum(), counted.sum());
    }
    step.metric("accuracy", logits.argmax(1).eq(labels).sum(), counted.sum());
    step.output("key", keys);
    step.output("logits", logits);
  }

 private:
  std::string prepared_path() const { return std::string(run().directory) + "/prepared"; }

  int64_t samples_of(Split split) const {
    return host().option<int64_t>(split == Split::kTrain ? "samples" : "val-samples");
  }

  at::Tensor classify(const dshost::Step& step, const at::Tensor& keys) {
    at::Tensor x = step["x"];
    if (poisoned_ && step.training()) {
      x = x.masked_fill(keys.eq(*poisoned_).unsqueeze(1), std::numeric_limits<float>::quiet_NaN());
    }
    at::Tensor h = input_(x);
    if (local_norm_) h = local_norm_(h);
    if (sync_norm_) h = sync_norm_(h);
    h = step.run(hidden_, at::dropout(h.tanh(), dropout_, step.training())).tanh();
    if (extras_) {
      h = h * frozen_ + input_(x.flip(1));
      // Some ranks use this weight, and in some steps none does.
      const at::Tensor chosen = keys.remainder(29).eq(0);
      if (chosen.any().item<bool>()) h = h + chosen.unsqueeze(1) * rare_;
    }
    if (carries_ && step.training()) {
      h = h + memory_;
      if (!step.filler()) memory_ = h.detach().mean(0).to(at::kFloat) / 2;
    }
    return output_(h);
  }

  double dropout_;
  bool extras_;
  bool carries_;
  bool sums_;
  std::optional<int64_t> poisoned_;
  std::optional<int64_t> outlier_;
  std::optional<toy::Faults> faults_;
  std::ofstream trace_;
  nn::Linear input_{nullptr};
  nn::BatchNorm1d local_norm_{nullptr};
  dshost::SyncBatchNorm sync_norm_{nullptr};
  dshost::Unit<nn::Linear> hidden_{0, nullptr};
  nn::Linear output_{nullptr};
  at::Tensor frozen_;
  at::Tensor rare_;
  at::Tensor memory_;
};

}  // namespace

DSHOST_PLUGIN(Toy, {
  "name": "toy", "kind": "model", "help": "A tiny classifier for tests",
  "options": [
    {"name": "samples", "type": "int", "default": 320, "min": 0, "help": "Training samples"},
    {"name": "val-samples", "type": "int", "default": 43, "min": 0, "help": "In other splits"},
    {"name": "stream", "type": "bool", "default": false, "help": "Do not tell how many there are"},
    {"name": "dropout", "type": "float", "default": 0, "help": "Dropout"},
    {"name": "norm", "type": "choice", "choices": ["none", "local", "sync"], "default": "none",
     "help": "Batch normalisation"},
    {"name": "extras", "type": "bool", "default": false,
     "help": "Add tied, frozen, unused and rarely used weights, and parameter groups"},
    {"name": "carry", "type": "bool", "default": false, "help": "Carry a memory between batches"},
    {"name": "sum", "type": "bool", "default": false,
     "help": "Give the loss as a sum, and its weight as a tensor"},
    {"name": "poison", "type": "int", "help": "This training sample is NaN"},
    {"name": "outlier", "type": "int", "help": "This training sample has a huge loss"},
    {"name": "faults", "type": "path", "alters-result": false, "help": "See faults.hpp"},
    {"name": "trace", "type": "bool", "default": false, "alters-result": false,
     "help": "Append 'epoch step key' for each training sample to keys-RANK, and 'set key' to sets-RANK"}
  ],
  "defaults": {"batch-size": 8, "max-epochs": 2, "optim.lr": 0.01}
});
