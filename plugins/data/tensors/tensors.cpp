// Samples from safetensors and .npy files.
#include <array>
#include <dshost/sdk/data.hpp>
#include <dshost/sdk/data_files.hpp>
#include <sstream>

#include "tables.hpp"

namespace dshost::tensors {
namespace {

namespace fs = std::filesystem;

constexpr std::array kSplitNames{"train", "val", "test", "predict"};
// The split without which each command, from DSH_FIT on, has nothing to do.
constexpr std::array kNeededSplits{Split::kTrain, Split::kVal, Split::kTest, Split::kPredict};

size_t index_of(Split split) { return static_cast<size_t>(split); }

fs::path find_directory(const Host& host) {
  auto directory = host.option<std::optional<std::string>>("dir");
  std::string flag = "--tensors.dir";
  try {
    if (!directory) {
      directory = host.setting<std::optional<std::string>>("model.data");
      flag = "--model.data";
    }
  } catch (const std::runtime_error&) {
    directory.reset();  // the model has no such option
  }
  if (!directory) throw UsageError("name the folder that holds the data with " + flag + " DIR");
  if (!fs::is_directory(*directory)) {
    throw UsageError(*directory + " is not a folder: point " + flag + " at the one that holds " +
                     "train.safetensors or train/NAME.npy");
  }
  return *directory;
}

class Tensors final : public Data {
 public:
  using Data::Data;

  int64_t open(Split split) override {
    // Not in the constructor, since a model's `prepare` may make the folder.
    const fs::path directory = find_directory(host());
    const std::string name = kSplitNames.at(index_of(split));
    std::optional<Tables>& tables = splits_.at(index_of(split));
    tables = Tables::open(directory, name);
    if (!tables && split == Split::kPredict) tables = Tables::open(directory, "test");
    if (!tables) {
      if (split != kNeededSplits.at(run().command)) return 0;
      throw UsageError(directory.string() + " holds neither " + name + ".safetensors nor " + name +
                       "/NAME.npy");
    }
    for (Table& table : tables->all()) {
      for (const fs::path& file : table.files()) add_data_file(host(), file);
      trim(table, split);
      // Validation and test sets never share a batch.
      if (split == Split::kTrain || split == Split::kPredict) {
        table.require_layout_of(tables->all().front());
      }
    }
    return tables->samples();
  }

  const int32_t* lengths(Split split) override { return opened(split).lengths(); }
  std::vector<double> sample_weights(Split split) override { return opened(split).weights(); }
  std::vector<NamedSource> named_sources(Split split) override { return opened(split).sources(); }

  std::vector<int32_t> sample_classes(Split split) override {
    const auto name = host().option<std::optional<std::string>>("classes");
    return name ? opened(split).classes(*name) : std::vector<int32_t>();
  }

  std::string sample_name(Split split, int64_t key) override { return opened(split).name_of(key); }
  void load(const BatchRequest& request) override { opened(request.split()).load(request); }

 private:
  void trim(Table& table, Split split) const {
    std::istringstream names(host().option<std::optional<std::string>>("trim").value_or(""));
    for (std::string tensor; std::getline(names >> std::ws, tensor, ',');) {
      // Data to predict from often lacks the targets.
      if (split != Split::kPredict || table.has(tensor)) table.trim(tensor);
    }
  }

  [[nodiscard]] const Tables& opened(Split split) const {
    return splits_.at(index_of(split)).value();
  }

  std::array<std::optional<Tables>, kSplitNames.size()> splits_;
};

}  // namespace
}  // namespace dshost::tensors

DSHOST_PLUGIN(dshost::tensors::Tensors, {
  "name": "tensors", "kind": "data", "help": "Samples from safetensors or .npy files, memory-mapped",
  "options": [
    {"name": "dir", "type": "path",
     "help": "The folder with train.safetensors or train/NAME.npy, etc.; by default --model.data"},
    {"name": "trim", "type": "string",
     "help": "Padded tensors, comma-separated, to cut to the longest sample of each batch"},
    {"name": "classes", "type": "string",
     "help": "The tensor that holds each sample's class, for --data.balance-classes"}
  ]
});
