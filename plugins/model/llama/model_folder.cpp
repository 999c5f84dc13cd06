#include "model_folder.hpp"

#include <dshost/run.h>

#include <set>

namespace llama {
namespace {

namespace fs = std::filesystem;
using dshost::UsageError;

Config read_config(const fs::path& folder) {
  if (fs::exists(folder / "adapter_config.json") && !fs::exists(folder / "config.json")) {
    throw UsageError(folder.string() + " holds an adapter; merge it into its base model first");
  }
  if (!fs::is_directory(folder)) {
    throw UsageError("--model.from: " + folder.string() + " is not a folder; " +
                     "`hf download NAME --local-dir DIR` fetches a model into one");
  }
  const fs::path file = folder / "config.json";
  try {
    return Config(read_object(file));
  } catch (const std::invalid_argument& error) {
    throw UsageError(file.string() + ": " + error.what());
  }
}

json vocabulary_in(const fs::path& file) {
  return fs::exists(file) ? read_object(file).value("/model/vocab"_json_pointer, json()) : json();
}

}  // namespace

ModelFolder::ModelFolder(const dshost::Host& host, fs::path path, bool wants_weights)
    : path_(std::move(path)), config_(read_config(path_)) {
  if (wants_weights) find_weights();
  if (!weights_.empty()) inspect_weights(host);
}

void ModelFolder::find_weights() {
  if (const fs::path single = path_ / "model.safetensors"; fs::exists(single)) {
    files_ = {weights_ = single};
    return;
  }
  if (const fs::path index = path_ / "model.safetensors.index.json"; fs::exists(index)) {
    std::set<fs::path> files;
    for (const json& file : read_object(index).value("weight_map", json())) {
      if (file.is_string()) files.insert(path_ / file.get<std::string>());
    }
    weights_ = index;
    files_.assign(files.begin(), files.end());
    return;
  }
  // Training from scratch would be a silent loss if these were the weights.
  const std::set<fs::path> endings{".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx"};
  for (const auto& entry : fs::directory_iterator(path_)) {
    const fs::path& file = entry.path();
    if (!endings.contains(file.extension()) || file.stem() == "training_args") continue;
    throw UsageError(path_.string() + " has " + file.filename().string() +
                     ", but neither model.safetensors nor its index. Load the model in " +
                     "transformers and call save_pretrained, or pass --model.scratch");
  }
}

void ModelFolder::inspect_weights(const dshost::Host& host) {
  std::map<std::string, dshost::safetensors::Tensor> tables;
  for (const fs::path& file : files_) {
    try {
      opened_.emplace_back(file);
    } catch (const std::runtime_error& error) {
      throw UsageError(error.what());
    }
    for (const auto& [name, tensor] : opened_.back().tensors()) {
      if (name == kEmbeddings || name == kHead) tables[name] = tensor;
    }
  }
  if (tables.empty()) return;
  stored_type_ = tables.rbegin()->second.dtype;
  if (!config_.is_tied || tables.size() == 1 ||
      std::ranges::equal(tables[kEmbeddings].data, tables[kHead].data)) {
    return;
  }
  config_.is_tied = false;
  config_.source["tie_word_embeddings"] = false;
  if (host.service<dsh_run>(DSH_RUN).rank != 0) return;
  host.warn(
      "config.json ties the head to the embeddings, but their weights differ; they are kept "
      "apart, as in transformers");
}

std::span<const std::byte> ModelFolder::fp32_values(const std::string& name) const {
  for (const dshost::safetensors::File& file : opened_) {
    const auto found = file.tensors().find(name);
    if (found != file.tensors().end() && found->second.dtype == "F32") return found->second.data;
  }
  return {};
}

void ModelFolder::refuse_another_tokenizer(const fs::path& other) const {
  const json own = vocabulary_in(path_ / "tokenizer.json");
  const json theirs = vocabulary_in(other / "tokenizer.json");
  if (own.is_null() || theirs.is_null()) return;
  // Tokens may have been added, or reserved ones renamed.
  for (const auto& [token, id] : own.items()) {
    if (!theirs.is_object() || !theirs.contains(token) || theirs[token] == id) continue;
    throw UsageError("the data was made with another tokenizer than that of " + path_.string() +
                     "; run dshost-tokenize with --tokenizer " + path_.string());
  }
}

}  // namespace llama
