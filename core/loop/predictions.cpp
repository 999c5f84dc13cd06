#include "core/loop/predictions.hpp"

#include <nlohmann/json.hpp>

#include "core/run/tensors.hpp"

namespace dshost {
namespace {

using nlohmann::json;

std::string encode(const Batch& batch, const Outputs& outputs) {
  json encoded{{"keys", batch.keys}, {"texts", outputs.texts}, {"tensors", json::object()}};
  for (const auto& [name, tensor] : outputs.tensors) {
    const at::Tensor copy = snapshot_of(tensor);
    encoded["tensors"][name] = {{"dtype", dtype_name(copy.scalar_type())},
                                {"shape", copy.sizes().vec()},
                                {"bytes", text_of(copy)}};
  }
  std::string bytes;
  json::to_cbor(encoded, bytes);
  return bytes;
}

template <class Map>
bool same_names(const Map& left, const Map& right) {
  return std::ranges::equal(left, right,
                            [](const auto& a, const auto& b) { return a.first == b.first; });
}

}  // namespace

void require_some(const Outputs& outputs) {
  if (!outputs.tensors.empty() || !outputs.texts.empty()) return;
  throw UsageError(
      "this model has no outputs to write; its step() must give them with step.output(NAME, rows)");
}

void Predictions::add(const Batch& batch, const Outputs& outputs) {
  if (!batch.filler) require_some(outputs);
  const auto all = ranks_->gather(batch.filler ? "" : encode(batch, outputs));
  if (!ranks_->leads()) return;
  for (const std::string& encoded : all) {
    if (!encoded.empty()) add_encoded(encoded);
  }
}

void Predictions::add_encoded(const std::string& encoded) {
  const json batch = json::from_cbor(encoded);
  std::vector<Sample> samples(batch["keys"].size());
  for (const auto& [name, tensor] : batch["tensors"].items()) {
    const at::Tensor rows = tensor_of(tensor["bytes"].get_ref<const std::string&>())
                                .view(dtype_named(tensor["dtype"].get<std::string>()))
                                .view(tensor["shape"].get<std::vector<int64_t>>());
    for (int64_t i = 0; i < rows.size(0); ++i) samples[i].tensors[name] = rows[i];
  }
  for (const auto& [name, texts] : batch["texts"].items()) {
    for (size_t i = 0; i < samples.size(); ++i) samples[i].texts[name] = texts[i];
  }

  const Sample& first = samples_.empty() ? samples.front() : samples_.begin()->second;
  if (!same_names(first.tensors, samples.front().tensors) ||
      !same_names(first.texts, samples.front().texts)) {
    throw std::runtime_error("the model must give the same outputs for every batch");
  }
  for (size_t i = 0; i < samples.size(); ++i) {
    const int64_t place = is_stream_ ? std::ssize(samples_) : batch["keys"][i].get<int64_t>();
    samples_[place] = std::move(samples[i]);
  }
}

PredictionTable Predictions::take_table() {
  PredictionTable table;
  for (auto& [place, sample] : std::exchange(samples_, {})) {
    table.places.push_back(place);
    for (auto& [name, row] : sample.tensors) table.tensors[name].push_back(std::move(row));
    for (auto& [name, text] : sample.texts) table.texts[name].push_back(std::move(text));
  }
  return table;
}

}  // namespace dshost
