// Runs a model that dshost-export has compiled. docs/reference/exported-models.md describes it.
#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros_like.h>

#include <array>
#include <dshost/sdk/model.hpp>
#include <map>

#include "deferred_gradients.hpp"
#include "gpu.hpp"

namespace exported {
namespace {

using dshost::UsageError;

// By split, which is also by command, from DSH_FIT on.
constexpr std::array kSplitNames{"train", "val", "test", "predict"};

at::ScalarType dtype_named(const std::string& name) { return c10::getStringToDtypeMap().at(name); }

std::string package_path(const dshost::Host& host) {
  if (!host.option<std::optional<std::string>>("id")) {
    throw UsageError("give a .pt2 file as MODEL; dshost-export writes one");
  }
  return host.setting<std::string>("model");
}

class Exported final : public dshost::Model {
 public:
  explicit Exported(dshost::Host host)
      : Model(host), package_(package_path(host)), description_(package_), device_(run().device) {
    if (description_.id != host.option<std::string>("id")) {
      package_.refuse("was replaced after this run had started; start it again");
    }
    promise(DSH_PROMISE_REPLAYABLE);
    check_device();
    if (specs_for(run().command).empty()) refuse_split(run().command);
    if (device_.is_cpu()) {
      // Otherwise ATen's indexed sums round by the order in which threads arrive.
      at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/true);
      at::globalContext().setDeterministicFillUninitializedMemory(false);
    }
  }

  void build(dshost::Builder& builder) override {
    for (const WeightSpec& spec : description_.weights) declare(spec, builder);
    traits().weight_per_sample = description_.weight_per_sample;
    unit_seed_ = at::ones({}, device_);

    const int32_t command = run().command;
    for (const int32_t split : {command, command == DSH_FIT ? DSH_SPLIT_VAL : command}) {
      if (!graphs_.at(split).empty()) continue;
      for (const GraphSpec* spec : specs_for(split)) {
        graphs_.at(split).emplace_back(package_, *spec, device_);
      }
    }
  }

  void step(const dshost::Step& step) override {
    Tensors inputs = weights_;
    const Graph& graph = add_batch(step, inputs);
    const GraphSpec& spec = graph.spec();
    const at::Tensor clock = step.clock();
    Tensors outputs;

    const auto run_graph = [&](const at::Tensor& seed) {
      inputs.insert(inputs.end(), {seed, clock});
      outputs = graph.run(std::move(inputs));
    };
    const auto number = [&](size_t i) -> dshost::Number {
      if (leaves_numbers_unread_) return outputs.front().select(0, static_cast<int64_t>(i));
      return outputs.front().const_data_ptr<float>()[i];
    };

    if (step.training()) {
      step.backward(gradients_of(spec).term([&](const at::Tensor& seed) {
        run_graph(seed);
        return take_gradients(outputs);
      }));
    } else {
      run_graph(unit_seed_);
    }

    step.loss(outputs.front().select(0, 0), number(1));
    for (size_t i = 0; i < spec.metrics.size(); ++i) {
      step.metric(spec.metrics[i].c_str(), number(2 * i + 2), number(2 * i + 3));
    }
    for (size_t i = 0; i < spec.predictions.size(); ++i) {
      step.output(spec.predictions[i].c_str(), outputs.at(i + 1));
    }
  }

 private:
  void check_device() const {
    const std::string type = c10::DeviceTypeName(device_.type(), /*lower_case=*/true);
    if (type != description_.device) {
      package_.refuse("was compiled for " + description_.device + ", but this run is on " + type);
    }
    if (!device_.is_cuda()) return;
    if (const std::string own = compute_capability(device_.index()); own != description_.gpu) {
      package_.refuse("was compiled for GPUs of compute capability " + description_.gpu +
                      ", but this one has " + own + "; export it on such a GPU");
    }
  }

  [[nodiscard]] std::vector<const GraphSpec*> specs_for(size_t split) const {
    const auto precision = host().setting<std::string>("precision");
    std::vector<const GraphSpec*> specs;
    for (const GraphSpec& spec : description_.graphs) {
      if (spec.precision == precision && std::ranges::count(spec.splits, kSplitNames.at(split)) > 0)
        specs.push_back(&spec);
    }
    return specs;
  }

  [[noreturn]] void refuse_split(size_t split) const {
    package_.refuse(c10::str("holds no ", kSplitNames.at(split),
                             " step; give the model one, and export it again"));
  }

  void declare(const WeightSpec& spec, dshost::Builder& builder) {
    const at::Tensor tensor = at::empty(spec.shape, dtype_named(spec.dtype));
    package_.read(spec.entry, {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()});
    tensor.set_requires_grad(spec.trained);
    const dshost::WeightOptions options{
        .optimizer = spec.optimizer.empty() ? nullptr : spec.optimizer.c_str(),
        .decay = spec.decays ? dshost::Decay::kAll : dshost::Decay::kNone,
        .rate_scale = spec.rate_scale};
    for (const std::string& name : spec.names) {
      spec.buffer ? builder.add_buffer(name, tensor) : builder.add_parameter(name, tensor, options);
    }
    weights_.push_back(tensor);
  }

  // Appends the batch's tensors, and finds the graph for their sizes.
  const Graph& add_batch(const dshost::Step& step, Tensors& inputs) const {
    const auto split = static_cast<size_t>(step.split());
    const std::vector<Graph>& graphs = graphs_.at(split);
    if (graphs.empty()) refuse_split(split);
    Shapes shapes;
    for (const InputSpec& input : graphs.front().spec().inputs) {
      const at::Tensor& tensor = inputs.emplace_back(step[input.name].contiguous());
      if (tensor.scalar_type() != dtype_named(input.dtype)) {
        throw UsageError(c10::str("the batch's '", input.name, "' is ",
                                  c10::getDtypeNames(tensor.scalar_type()).first,
                                  ", but the model was exported for ", input.dtype));
      }
      shapes.emplace_back(tensor.sizes().data(), tensor.sizes().size());
    }
    for (const Graph& graph : graphs) {
      if (graph.spec().misfit(shapes).empty()) return graph;
    }
    throw UsageError(graphs.front().spec().misfit(shapes));
  }

  DeferredGradients& gradients_of(const GraphSpec& spec) {
    if (!gradients_.contains(&spec)) {
      Tensors parameters;
      for (const size_t position : spec.gradients) parameters.push_back(weights_.at(position));
      gradients_.emplace(&spec, parameters);
    }
    return gradients_.at(&spec);
  }

  // A batch without weight gives zeros, since a mean over nothing has NaN for its gradient.
  Tensors take_gradients(Tensors& outputs) const {
    Tensors gradients(std::make_move_iterator(outputs.begin() + 1),
                      std::make_move_iterator(outputs.end()));
    const at::Tensor& numbers = outputs.front();
    const at::Tensor weightless =
        leaves_numbers_unread_ ? numbers.select(0, 1).eq(0) : at::Tensor();
    for (at::Tensor& gradient : gradients) {
      if (leaves_numbers_unread_) {
        gradient = gradient.masked_fill(weightless, 0);
      } else if (numbers.const_data_ptr<float>()[1] == 0) {
        gradient = at::zeros_like(gradient);
      } else if (gradient.storage().use_count() > 1) {
        gradient = gradient.clone();  // two may be equal, and each is then scaled in place
      }
    }
    return gradients;
  }

  dshost::Package package_;
  Description description_;
  at::Device device_;
  // Reading the loss's weight or a metric would wait for a GPU.
  bool leaves_numbers_unread_ =
      !device_.is_cpu() || host().setting<std::string>("check-steps") == "late";
  Tensors weights_;
  at::Tensor unit_seed_;
  std::array<std::vector<Graph>, kSplitNames.size()> graphs_;
  std::map<const GraphSpec*, DeferredGradients> gradients_;
};

}  // namespace
}  // namespace exported

DSHOST_PLUGIN(exported::Exported, {
  "name": "exported", "kind": "model", "opens": ".pt2", "data": "tensors",
  "help": "Runs a model from dshost-export; give its .pt2 file as MODEL",
  "options": [
    {"name": "data", "type": "path", "help": "The data folder that dshost-export --data wrote"},
    {"name": "id", "type": "string", "transient": true, "alters-result": false,
     "help": "The hash that the .pt2 file must have; by default the one that it had at the start"}
  ]
});
