#include "core/loop/network.hpp"

#include <ATen/DLConvertor.h>

#include <dshost/sdk/tensor.hpp>

#include "core/loop/network_builder.hpp"

namespace dshost {

Network::Network(Context& context)
    : context_(&context),
      objectives_(context.job),
      service_(*this, context.host, make_weights_table()) {
  context.offer(DSH_WEIGHTS, static_cast<const dsh_weights*>(&service_));
}

dsh_weights Network::make_weights_table() {
  return {.size = DSH_WEIGHTS_SIZE,
          .count = [](const dsh_weights* table) -> uint64_t {
            return WeightsService::owner(table).weights_.size();
          },
          .describe = [](const dsh_weights* table, uint64_t index) -> const dsh_weight* {
            const auto& weights = WeightsService::owner(table).weights_;
            return index < weights.size() ? &weights[index].info : nullptr;
          },
          .read = WeightsService::serve<&Network::read_weight>,
          .write = WeightsService::serve<&Network::write_weight>,
          .gradient = WeightsService::serve<&Network::read_gradient>,
          .view = WeightsService::serve<&Network::view>,
          .release = [](dsh_tensor* tensor) { adopt(tensor); },
          .flops_per_weight =
              [](const dsh_weights* table) {
                return WeightsService::owner(table).traits_.flops_per_weight;
              }};
}

void Network::build() {
  context_->events.enter(Activity::kBuilding);
  model_ = require_interface<dsh_model>(context_->plugins.of_kind("model"), DSH_MODEL);
  strategy_ = require_interface<dsh_strategy>(context_->plugins.of_kind("strategy"), DSH_STRATEGY);

  NetworkBuilder builder(*context_, objectives_, *strategy_, weights_);
  model_->call(&dsh_model::build, builder.table(), &traits_);
  builder.finish();

  const dsh_slice* const* slices = nullptr;
  uint64_t count = 0;
  strategy_->call(&dsh_strategy::start, &slices, &count);
  for (const dsh_slice* slice : std::span(slices, count)) weights_.at(slice->weight).slice = slice;
}

bool Network::needs_fillers() const {
  return strategy()->lockstep != 0 || traits_.uses_collectives != 0;
}

at::Tensor Network::read(size_t index) const {
  if (strategy()->read_weight == nullptr) return at(index).tensor.detach();
  dsh_tensor* whole = nullptr;
  strategy().call(&dsh_strategy::read_weight, index, &whole);
  return adopt(whole);
}

void Network::announce_written(size_t index) const {
  if (strategy()->weight_written != nullptr) strategy().call(&dsh_strategy::weight_written, index);
}

const Weight& Network::at(uint64_t index) const {
  if (index >= weights_.size()) {
    throw std::out_of_range("there is no weight number " + std::to_string(index));
  }
  return weights_[index];
}

void Network::read_weight(uint64_t index, dsh_tensor** tensor) const {
  *tensor = hand_over(read(index));
}

void Network::write_weight(uint64_t index, dsh_tensor* tensor) const {
  const Weight& weight = at(index);
  const at::Tensor source = borrow(tensor).detach();
  if (source.sizes() != weight.shape) {
    throw std::invalid_argument(c10::str("'", weight.name(), "' has the shape ",
                                         at::IntArrayRef(weight.shape), ", not ", source.sizes()));
  }
  if (weight.slice != nullptr) {
    const at::Tensor values = borrow(weight.slice->values).view(-1);
    values.copy_(source.reshape(-1).narrow(0, weight.slice->offset, values.numel()));
  }
  announce_written(index);
}

void Network::read_gradient(uint64_t index, dsh_tensor** tensor) const {
  const dsh_slice* slice = at(index).slice;
  *tensor = slice != nullptr ? hand_over(borrow(slice->gradient)) : nullptr;
}

void Network::view(dsh_tensor* tensor, DLManagedTensor** view) const {
  if (tensor == nullptr) throw std::invalid_argument("there is no tensor to view");
  *view = at::toDLPack(borrow(tensor).detach().cpu().contiguous());
}

}  // namespace dshost
