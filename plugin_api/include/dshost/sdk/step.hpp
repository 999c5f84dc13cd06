// One batch on its way through a model: its tensors in, and loss, metrics and outputs out.
#pragma once

#include <dshost/model.h>

#include <dshost/sdk/data.hpp>
#include <dshost/sdk/tensor.hpp>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace dshost {

// A plain number or a one-element tensor. A tensor stays on its device until it is needed.
class Number {
 public:
  Number(at::Tensor tensor) : tensor_(std::move(tensor)) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Number(T value) : value_(static_cast<double>(value)) {}

  [[nodiscard]] dsh_number lent() const { return {.tensor = lend(tensor_), .value = value_}; }

  [[nodiscard]] double read() const { return tensor_.defined() ? tensor_.item<double>() : value_; }

 private:
  at::Tensor tensor_;
  double value_ = 0;
};

// A module that a strategy may shard and gather as one. Builder::unit makes it; Step::run runs it.
template <class Module>
struct Unit {
  int32_t id;
  Module module;
};

class Step {
 public:
  Step(Host host, const dsh_step& table) : host_(host), table_(&table) {}

  [[nodiscard]] Split split() const { return static_cast<Split>(table_->split); }
  [[nodiscard]] bool training() const { return split() == Split::kTrain; }
  // Which loss to compute, for a model with several optimizers. It is 0 outside training.
  [[nodiscard]] int32_t pass() const { return table_->pass; }
  // Whether the batch only keeps this rank in step with the others. Its results are discarded.
  [[nodiscard]] bool filler() const { return table_->filler != 0; }
  // The number of samples, and their keys.
  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(table_->sample_count); }
  [[nodiscard]] std::span<const int64_t> keys() const {
    return {table_->keys, table_->sample_count};
  }

  // The named validation or test set that the whole batch is of. It is empty if there is none.
  [[nodiscard]] std::string_view source() const {
    const bool is_named = DSH_HAS(dsh_step, table_, source);
    return is_named ? table_->source : "";
  }

  // The batch's tensor of that name, on the device.
  [[nodiscard]] at::Tensor operator[](std::string_view name) const {
    for (uint64_t i = 0; i < table_->tensor_count; ++i) {
      if (name == table_->tensor_names[i]) return borrow(table_->tensors[i]);
    }
    std::string message = "the batch has no tensor '" + std::string(name) + "'; it has:";
    for (uint64_t i = 0; i < table_->tensor_count; ++i) {
      message += std::string(" ") + table_->tensor_names[i];
    }
    throw std::runtime_error(message);
  }

  // The updates and the epochs done, as two int64 on the device. To anneal by it keeps a model
  // replayable, which reading run().progress does not.
  [[nodiscard]] at::Tensor clock() const {
    const bool is_offered = DSH_HAS(dsh_step, table_, clock);
    if (!is_offered) throw UsageError("Step::clock needs dshost 1.1");
    dsh_tensor* handle = nullptr;
    host_.check(table_->clock(table_, &handle));
    return adopt(handle);
  }

  // The loss, summed over `weight` samples or tokens.
  void loss(const at::Tensor& sum, const Number& weight) const {
    host_.check(table_->set_loss(table_, lend(sum), weight.lent()));
  }

  // The same from a mean over `count` samples or tokens. A mean over nothing has NaN for its
  // gradient, so the count must be known before backward: on a GPU, a tensor costs a wait.
  void mean_loss(const at::Tensor& mean, const Number& count) const {
    const double known = count.read();
    loss(mean.to(at::kFloat).mul(known), known);
  }

  // A further term of the loss sum, whose backward pass runs now.
  void backward(const at::Tensor& sum) const { host_.check(table_->backward(table_, lend(sum))); }

  // Adds to train/NAME, val/NAME and so on, which is the sum of sums over the sum of weights.
  void metric(const char* name, const Number& sum, const Number& weight) const {
    host_.check(table_->add_metric(table_, name, sum.lent(), weight.lent()));
  }

  // A result for `predict`, --output and calling programs: a row or a text for each sample.
  void output(const char* name, const at::Tensor& rows) const {
    host_.check(table_->output_tensor(table_, name, lend(rows)));
  }

  void output(const char* name, const std::vector<std::string>& texts) const {
    if (texts.size() != table_->sample_count) {
      throw std::runtime_error(std::string("output '") + name + "' needs one text a sample");
    }
    std::vector<const char*> pointers;
    pointers.reserve(texts.size());
    for (const std::string& text : texts) pointers.push_back(text.c_str());
    host_.check(table_->output_texts(table_, name, pointers.data()));
  }

  // Calls the unit's forward, with `rest` after the input. With --recompute it is called again
  // during backward, with the same input and copies of `rest`.
  template <class Module, class... Rest>
  at::Tensor run(Unit<Module>& unit, at::Tensor input, Rest&&... rest) const {
    input = cross(table_->enter_unit, unit.id, std::move(input));
    if (DSH_HAS(dsh_step, table_, recompute_unit)) {
      offer_replay([module = unit.module, input, version = input._version(), rest...]() mutable {
        if (input._version() != version) {
          throw std::runtime_error("--recompute cannot repeat a unit whose input changed in place");
        }
        module->forward(input, rest...);
      });
    }
    return cross(table_->leave_unit, unit.id,
                 unit.module->forward(input, std::forward<Rest>(rest)...));
  }

 private:
  void offer_replay(std::function<void()> forward) const {
    struct Replay {
      Host host;
      std::function<void()> forward;
    };
    host_.check(table_->recompute_unit(
        table_,
        [](void* context) {
          const Replay& replay = *static_cast<Replay*>(context);
          return replay.host.guard(replay.forward);
        },
        [](void* context) { delete static_cast<Replay*>(context); },
        new Replay{host_, std::move(forward)}));
  }

  at::Tensor cross(decltype(dsh_step::enter_unit) seam, int32_t unit, at::Tensor tensor) const {
    dsh_tensor* handle = hand_over(std::move(tensor));
    dsh_error* error = seam(table_, unit, &handle, 1);
    tensor = adopt(handle);
    host_.check(error);
    return tensor;
  }

  Host host_;
  const dsh_step* table_;
};

}  // namespace dshost
