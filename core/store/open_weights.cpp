// Finds the weights that a user's path stands for.
#include <dshost/sdk/checkpoint_link.hpp>
#include <dshost/sdk/host.hpp>
#include <dshost/sdk/run_layout.hpp>
#include <dshost/sdk/safetensors.hpp>
#include <set>

#include "core/store/checkpoint.hpp"
#include "core/store/layout.hpp"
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

// A run that was extended and then stopped still has its earlier model.safetensors.
bool has_current_final_weights(const fs::path& run, const fs::path& newest) {
  if (!fs::exists(run / kModelFile) || !fs::exists(run / kSummaryFile)) return false;
  try {
    const json summary = read_json(run / kSummaryFile);
    return summary.is_object() && summary.value("status", json()) == "finished" &&
           summary.value("step", json(0)) >=
               parse_step_name(newest.filename().string()).value_or(0);
  } catch (const FormatError&) {
    return false;
  }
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

TensorSet open_present_weights(const fs::path& path) {
  if (!fs::exists(path))
    throw UsageError("there are no weights at " + path.string() + ": it does not exist");
  if (!fs::is_directory(path)) return open_file(path);

  const std::vector<fs::path> checkpoints = find_checkpoints(path);
  if (checkpoints.empty() || has_current_final_weights(path, checkpoints.back())) {
    return open_file(find_weights_file(path));
  }
  const Checkpoint checkpoint(checkpoints.back());
  checkpoint.verify();
  return checkpoint.section("model");
}

}  // namespace

TensorSet open_weights(const fs::path& path) {
  return read_beside_live_run(path,
                              [&] { return open_present_weights(follow_checkpoint_link(path)); });
}

}  // namespace dshost::store
