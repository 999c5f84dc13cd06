#include "core/model/recomputation.hpp"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include "core/model/autocast.hpp"
#include "core/model/weight_casts.hpp"
#include "core/run/generators.hpp"

namespace dshost {
namespace {

using torch::autograd::SavedVariableHooks;

// One run of one unit.
struct Frame {
  at::Device device;
  at::ScalarType compute_type;
  std::function<void()> replay;
  std::vector<at::Tensor> generators;
  size_t dropped = 0;
  std::vector<at::Tensor> remade;
};

thread_local std::shared_ptr<Frame> dropping;
thread_local Frame* remaking = nullptr;

void remake(Frame& frame) {
  const std::vector<at::Tensor> generators = generator_states(frame.device);
  set_generator_states(frame.device, frame.generators);
  {
    const c10::AutoGradMode gradients(true);
    const Autocast autocast(frame.device.type(), frame.compute_type);
    remaking = &frame;
    const auto done = c10::make_scope_exit([] { remaking = nullptr; });
    std::exchange(frame.replay, nullptr)();
  }
  set_generator_states(frame.device, generators);
  if (frame.remade.size() != frame.dropped) {
    throw std::runtime_error(
        "--recompute needs each unit (a block of layers) to do the same when it runs again, but "
        "one saved a different number of tensors for backward");
  }
}

class Dropped : public SavedVariableHooks {
 public:
  explicit Dropped(std::shared_ptr<Frame> frame)
      : frame_(std::move(frame)), index_(frame_->dropped++) {}
  Dropped(const Dropped&) = delete;
  Dropped& operator=(const Dropped&) = delete;
  // Autograd lets go of it once its node has run.
  ~Dropped() override {
    if (index_ < frame_->remade.size()) frame_->remade[index_].reset();
  }

  void call_pack_hook(const at::Tensor& /*tensor*/) override {}

  at::Tensor call_unpack_hook() override {
    if (frame_->replay) remake(*frame_);
    return frame_->remade.at(index_);
  }

 private:
  std::shared_ptr<Frame> frame_;
  size_t index_;
};

class Remade : public SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override {
    kept_ = tensor.variable_data();
    remaking->remade.push_back(kept_);
  }

  at::Tensor call_unpack_hook() override { return kept_; }

 private:
  at::Tensor kept_;
};

// LibTorch's stack of saved-tensor hooks holds Python objects; C++ gets at it through the engine.
class RecomputingEngine : public torch::autograd::Engine {
 public:
  std::unique_ptr<SavedVariableHooks> get_default_saved_variable_hooks() override {
    if (remaking != nullptr) return std::make_unique<Remade>();
    if (dropping) return std::make_unique<Dropped>(dropping);
    return WeightCasts::hooks();
  }
};

}  // namespace

void Recomputation::install() {
  torch::autograd::set_default_engine_stub([]() -> torch::autograd::Engine& {
    static RecomputingEngine engine;
    return engine;
  });
}

Recomputation::Recomputation(at::Device device, at::ScalarType compute_type,
                             std::function<void()> replay) {
  dropping =
      std::make_shared<Frame>(device, compute_type, std::move(replay), generator_states(device));
}

Recomputation::~Recomputation() { dropping.reset(); }

}  // namespace dshost
