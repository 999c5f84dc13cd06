// Data for the toy model whose sources are interleaved, and one of whose samples can be broken.
#include <algorithm>
#include <dshost/sdk/data.hpp>
#include <fstream>

namespace {

using dshost::Split;

constexpr int64_t kSamples = 90;
constexpr int64_t kInputs = 8;

class Records : public dshost::Data {
 public:
  using Data::Data;

  int64_t open(Split /*split*/) override { return kSamples; }

  std::vector<dshost::NamedSource> named_sources(Split /*split*/) override {
    return {{"rest"}, {host().option<std::string>("name")}};
  }

  std::vector<int32_t> sample_sources(Split /*split*/) override {
    std::vector<int32_t> sources(kSamples);
    for (int64_t key = 0; key < kSamples; key += 10) sources[key] = 1;
    return sources;
  }

  std::vector<double> sample_weights(Split /*split*/) override {
    if (!host().option<bool>("skip")) return {};
    std::vector<double> weights(kSamples, 1);
    weights.at(broken_.value()) = 0;
    return weights;
  }

  std::string sample_name(Split /*split*/, int64_t key) override {
    return "records.csv, line " + std::to_string(key + 1);
  }

  void load(const dshost::BatchRequest& request) override {
    if (request.size() > host().option<int64_t>("most")) throw std::runtime_error("too many");
    auto* x = static_cast<float*>(request.allocate("x", "F32", {request.size(), kInputs}));
    auto* y = static_cast<int64_t*>(request.allocate("y", "I64", {request.size()}));
    for (int64_t row = 0; row < request.size(); ++row) {
      const int64_t key = request.keys()[row];
      if (key == broken_ && request.split() == Split::kTrain) throw std::runtime_error("no label");
      for (int64_t i = 0; i < kInputs; ++i) {
        *x++ = static_cast<float>(dsh_mix(request.seed_at(row), i) % 16) / 8 - 1;
      }
      *y++ = key % 4;
      if (request.table().seeds != nullptr) note(request, row);
    }
  }

 private:
  // Appends "key seed_at seed_of" to seeds-RANK.
  void note(const dshost::BatchRequest& request, int64_t row) const {
    const int64_t key = request.keys()[row];
    std::ofstream(std::string(run().directory) + "/seeds-" + std::to_string(run().rank),
                  std::ios::app)
        << key << ' ' << request.seed_at(row) << ' ' << request.seed_of(key) << '\n';
  }

  std::optional<int64_t> broken_ = host().option<std::optional<int64_t>>("broken");
};

}  // namespace

DSHOST_PLUGIN(Records, {
  "name": "records", "kind": "data", "help": "Data with interleaved sources, for tests",
  "options": [
    {"name": "name", "type": "string", "default": "tenth", "help": "Of every tenth sample's source"},
    {"name": "broken", "type": "int", "help": "This training sample cannot be loaded"},
    {"name": "skip", "type": "bool", "default": false, "help": "Give that sample the weight 0"},
    {"name": "most", "type": "int", "default": 1000, "help": "Larger batches cannot be loaded"}
  ]
});
