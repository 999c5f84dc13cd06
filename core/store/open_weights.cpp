// Finds the weights that a user's path stands for.
#include <dshost/sdk/checkpoint_link.hpp>
#include <dshost/sdk/host.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <dshost/sdk/safetensors.hpp>
#include <set>

#include "core/store/checkpoint.hpp"
#include "core/store/layout.hpp"
#include "core/store/model_state.hpp"
#include "core/store/tensor_set.hpp"

namespace dshost::store {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using safetensors::FormatError;

constexpr std::string_view kFileSuffix = ".safetensors";
constexpr std::string_view kIndexSuffix = ".safetensors.index.json";

json read_json(const fs::path& path) {
  const MappedFile file(path);
  if (file.text().size() > safetensors::kMaxHeaderBytes) {
    throw FormatError("it is over the limit of 100 MB");
  }
  return safetensors::parse_json(file.text(), 64);
}

TensorSet open_index(const fs::path& path) {
  try {
    const json index = read_json(path);
    if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
      throw FormatError("it has no weight_map");
    }
    const auto& shard_of = index["weight_map"].get_ref<const json::object_t&>();
    std::set<fs::path> shards;
    for (const auto& [name, shard] : shard_of) {
      if (!shard.is_string() || !stays_inside(shard.get<std::string>())) {
        throw FormatError("the shard of '" + name + "' is not a file in its folder");
      }
      shards.insert(path.parent_path() / shard.get<std::string>());
    }
    TensorSet weights({shards.begin(), shards.end()});
    for (const auto& [name, shard] : shard_of) {
      if (!weights.tensors().contains(name)) throw FormatError("no shard holds '" + name + "'");
    }
    return weights;
  } catch (const FormatError& error) {
    throw std::runtime_error(path.string() + " is not a valid safetensors index: " + error.what());
  }
}

TensorSet open_file(const fs::path& path) {
  const fs::path extension = path.extension();
  if (extension == ".json") return open_index(path);
  if (extension == ".bin" || extension == ".pt" || extension == ".pth" || extension == ".ckpt") {
    throw UsageError(path.string() + " is named like a pickle, which dshost does not read: " +
                     "convert it with dshost-convert, or with safetensors.torch.save_file");
  }
  return TensorSet({path});
}

std::optional<int64_t> step_of_final_weights(const fs::path& run) {
  if (!fs::exists(run / kModelFile) || !fs::exists(run / kSummaryFile)) return std::nullopt;
  try {
    json summary = read_json(run / kSummaryFile);
    const bool has_finished = summary.is_object() && summary["status"] == "finished";
    if (!has_finished || !summary["step"].is_number_integer()) return std::nullopt;
    return summary["step"].get<int64_t>();
  } catch (const FormatError&) {
    return std::nullopt;
  }
}

// A run that was extended and then stopped still has its earlier model.safetensors.
bool has_current_final_weights(const fs::path& run, const fs::path& newest) {
  return step_of_final_weights(run) >= parse_step_name(newest.filename().string()).value_or(0);
}

// The one index in a Hugging Face folder, or else its one weights file.
fs::path find_weights_file(const fs::path& folder) {
  for (const std::string_view suffix : {kIndexSuffix, kFileSuffix}) {
    const fs::path usual = folder / std::string("model").append(suffix);
    if (fs::exists(usual)) return usual;
  }
  for (const std::string_view suffix : {kIndexSuffix, kFileSuffix}) {
    std::vector<std::string> names = list_names(folder);
    std::erase_if(names, [&](const std::string& name) { return !name.ends_with(suffix); });
    if (names.size() == 1) return folder / names[0];
    if (names.size() > 1) {
      throw UsageError(folder.string() + " holds several sets of weights, such as " + names[0] +
                       " and " + names[1] + ": name the file that you mean");
    }
  }
  throw UsageError(folder.string() + " holds no checkpoint and no .safetensors file");
}

// Version 1.0 left the model's state out of the final weights, but its last checkpoint has it.
TensorSet with_state_of_its_run(const TensorSet& weights, const fs::path& file) {
  const fs::path run = fs::absolute(file).parent_path();
  if (file.filename() != kModelFile || has_model_state(weights)) return weights;
  const auto steps = find_steps(run / kCheckpointsFolder);
  const auto last = steps.find(step_of_final_weights(run).value_or(-1));
  if (last == steps.end()) return weights;
  std::optional<Checkpoint> checkpoint;
  TensorSet both;
  try {
    both = with_model_state(weights, checkpoint.emplace(last->second));
  } catch (const std::runtime_error&) {
    return weights;  // the file is then all that is left of the run
  }
  if (has_model_state(both)) checkpoint->verify();
  return both;
}

TensorSet open_present_weights(const fs::path& path) {
  if (!fs::exists(path))
    throw UsageError("there are no weights at " + path.string() + ": it does not exist");
  if (!fs::is_directory(path)) return with_state_of_its_run(open_file(path), path);

  const std::vector<fs::path> checkpoints = find_checkpoints(path);
  if (checkpoints.empty() || has_current_final_weights(path, checkpoints.back())) {
    const fs::path file = find_weights_file(path);
    return with_state_of_its_run(open_file(file), file);
  }
  const Checkpoint checkpoint(checkpoints.back());
  checkpoint.verify();
  return weights_and_state(checkpoint);
}

}  // namespace

TensorSet open_weights(const fs::path& path) {
  return read_beside_live_run(path,
                              [&] { return open_present_weights(follow_checkpoint_link(path)); });
}

}  // namespace dshost::store
