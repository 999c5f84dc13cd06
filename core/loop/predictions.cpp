#include "core/loop/predictions.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <dshost/sdk/run_layout.hpp>
#include <nlohmann/json.hpp>

#include "core/run/tensors.hpp"
#include "core/store/durable_file.hpp"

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

// Rows of unequal shape are laid end to end, with their shapes beside them.
void add_pieces(const std::string& name, std::vector<at::Tensor> rows,
                std::vector<store::Piece>& pieces) {
  const at::Tensor first = rows.front();
  if (std::ranges::all_of(rows, [&](const at::Tensor& row) { return row.is_same_size(first); })) {
    pieces.push_back(piece_of(name, at::stack(rows)));
    return;
  }
  std::vector<int64_t> shapes;
  for (at::Tensor& row : rows) {
    if (row.dim() != first.dim()) {
      throw std::runtime_error("the output '" + name + "' changes its number of dimensions");
    }
    shapes.insert(shapes.end(), row.sizes().begin(), row.sizes().end());
    row = row.reshape(-1);
  }
  const at::Tensor table = tensor_of(std::as_bytes(std::span(shapes))).view(at::kLong);
  pieces.push_back(piece_of(name, at::cat(rows)));
  pieces.push_back(piece_of(name + ".shapes", table.view({-1, first.dim()})));
}

}  // namespace

void Predictions::add(const Batch& batch, const Outputs& outputs) {
  if (!batch.filler && outputs.tensors.empty() && outputs.texts.empty()) {
    throw UsageError("this model gives no outputs for predict");
  }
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

void Predictions::write(const std::filesystem::path& directory) const {
  if (samples_.empty()) return;
  const Sample& first = samples_.begin()->second;
  if (!first.tensors.empty()) write_tensors(directory / kPredictedTensorsFile);
  if (!first.texts.empty()) write_texts(directory / kPredictedTextsFile);
}

void Predictions::write_tensors(const std::filesystem::path& path) const {
  std::map<std::string, std::vector<at::Tensor>> rows;
  for (const auto& [place, sample] : samples_) {
    for (const auto& [name, row] : sample.tensors) rows[name].push_back(row);
  }
  std::vector<store::Piece> pieces;
  for (auto& [name, tensors] : rows) add_pieces(name, std::move(tensors), pieces);
  store::replace_with_tensors(path, std::move(pieces));
  ranks_->host().info(c10::str(samples_.size(), " predictions in ", path.string()));
}

void Predictions::write_texts(const std::filesystem::path& path) const {
  std::string lines;
  for (const auto& [place, sample] : samples_) {
    // A model that writes bytes may stop in the middle of a character.
    lines += json(sample.texts).dump(-1, ' ', false, json::error_handler_t::replace) + "\n";
  }
  store::replace_file(path, lines);
  ranks_->host().info(c10::str(samples_.size(), " predictions in ", path.string()));
}

}  // namespace dshost
