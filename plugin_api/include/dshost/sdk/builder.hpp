// How a model declares its weights.
#pragma once

#include <dshost/model.h>
#include <torch/nn/module.h>

#include <dshost/sdk/step.hpp>
#include <memory>
#include <string>
#include <vector>

namespace dshost {

// Which parameters weight decay applies to.
enum class Decay : uint8_t {
  kAll,
  kMatricesOnly,  // not biases or normalisation gains
  kNone
};

struct WeightOptions {
  const char* optimizer = nullptr;  // one of the manifest's "optimizers"; the first by default
  Decay decay = Decay::kAll;
  double rate_scale = 1;  // multiplies the learning rate; 0 freezes the parameters
  int32_t layer = 0;      // depth from the input, for --optim.layer-decay
};

class Builder {
 public:
  Builder(Host host, const dsh_builder& table) : host_(host), table_(&table) {}

  // Declares the module's parameters and buffers as PREFIX.NAME, or as NAME if the prefix is empty.
  // A parameter that does not require a gradient is frozen.
  template <class Module>
  Module add(const std::string& prefix, Module module, const WeightOptions& options = {}) {
    const std::string stem = prefix.empty() ? prefix : prefix + ".";
    for (const auto& item : module->named_parameters()) {
      add_parameter(stem + item.key(), item.value(), options);
    }
    for (const auto& item : module->named_buffers()) add_buffer(stem + item.key(), item.value());
    modules_.push_back(module.ptr());
    return module;
  }

  // The same for a module that `make` returns, built from a seed of its own as one unit.
  template <class Make>
  auto unit(const std::string& name, const Make& make, const WeightOptions& options = {}) {
    int32_t id = 0;
    host_.check(table_->begin_unit(table_, name.c_str(), &id));
    auto module = add(name, make(), options);
    host_.check(table_->end_unit(table_));
    return Unit<decltype(module)>{id, module};
  }

  // Declares one parameter. Declaring a tensor under a second name ties the two.
  at::Tensor add_parameter(const std::string& name, at::Tensor tensor,
                           const WeightOptions& options = {}) {
    const bool decays = options.decay == Decay::kAll ||
                        (options.decay == Decay::kMatricesOnly && tensor.dim() >= 2);
    const bool frozen = !tensor.requires_grad() || options.rate_scale == 0;
    declare(name, tensor, (decays ? 0 : DSH_WEIGHT_NO_DECAY) | (frozen ? DSH_WEIGHT_FROZEN : 0),
            options);
    return tensor;
  }

  // Declares a tensor that is saved and not trained. Change it in place: the core and the strategy
  // hold on to this very tensor.
  at::Tensor add_buffer(const std::string& name, at::Tensor tensor) {
    declare(name, tensor, DSH_WEIGHT_BUFFER, {});
    return tensor;
  }

  [[nodiscard]] const std::vector<std::shared_ptr<torch::nn::Module>>& modules() const {
    return modules_;
  }

 private:
  void declare(const std::string& name, const at::Tensor& tensor, uint32_t flags,
               const WeightOptions& options) const {
    const dsh_weight_spec spec{.size = DSH_WEIGHT_SPEC_SIZE,
                               .flags = flags,
                               .name = name.c_str(),
                               .tensor = lend(tensor),
                               .optimizer = options.optimizer,
                               .rate_scale = options.rate_scale,
                               .layer = options.layer};
    host_.check(table_->add_weight(table_, &spec));
  }

  Host host_;
  const dsh_builder* table_;
  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
};

}  // namespace dshost
