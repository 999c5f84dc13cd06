#include "core/sampler/pools.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <dshost/sdk/host.hpp>
#include <iomanip>
#include <map>
#include <sstream>

#include "core/sampler/epoch_order.hpp"

namespace dshost {
namespace {

std::string list_names(std::span<const NamedKeys> sources) {
  std::string names;
  for (const NamedKeys& source : sources)
    names += (names.empty() ? "'" : ", '") + source.name + "'";
  return names;
}

std::string trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(' ');
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(' ') - first + 1);
}

std::pair<std::string, double> read_entry(const std::string& entry) {
  const size_t sign = entry.find('=');
  const std::string number = sign == std::string::npos ? "" : trimmed(entry.substr(sign + 1));
  double weight = 0;
  const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), weight);
  if (error != std::errc() || end != number.data() + number.size()) {
    throw UsageError("--data.mix takes NAME=WEIGHT between commas, such as web=3,books=1, and '" +
                     entry + "' is not of that form");
  }
  if (!std::isfinite(weight) || weight < 0) {
    throw UsageError("--data.mix has '" + entry + "', but a weight must be finite and 0 or more");
  }
  return {trimmed(entry.substr(0, sign)), weight};
}

// The weight of each source, of which the largest is between 1 and 2.
std::vector<double> read_mix(const std::string& mix, std::span<const NamedKeys> sources) {
  std::map<std::string, double> given;
  std::istringstream entries(mix);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const auto [name, weight] = read_entry(entry);
    if (std::ranges::find(sources, name, &NamedKeys::name) == sources.end()) {
      throw UsageError("--data.mix names '" + name + "', and the training data has no such " +
                       "source; it has " + list_names(sources));
    }
    if (!given.emplace(name, weight).second) {
      throw UsageError("--data.mix names '" + name + "' twice");
    }
  }
  std::vector<double> weights;
  for (const NamedKeys& source : sources) {
    if (!given.contains(source.name)) {
      throw UsageError("--data.mix gives no weight to the source '" + source.name +
                       "': add one, or '" + source.name + "=0' to leave it out");
    }
    weights.push_back(given[source.name]);
  }
  const double largest = std::ranges::max(weights);
  if (largest == 0) throw UsageError("--data.mix gives every source the weight 0");
  for (double& weight : weights) weight = std::ldexp(weight, -std::ilogb(largest));
  return weights;
}

void check_options(const DrawSettings& draws, const SampleSource& data) {
  if (draws.mix && draws.balance_sources) {
    throw UsageError(
        "--data.mix and --data.balance-sources both set the sources' shares: drop one of the two");
  }
  if (draws.mixes() && data.sources.empty()) {
    throw UsageError(std::string(draws.mix ? "--data.mix" : "--data.balance-sources") +
                     " needs training data with named sources, and this data has none: drop the " +
                     "option, or use data that names its sources");
  }
  if (draws.balance_classes && data.classes.empty()) {
    throw UsageError(
        "--data.balance-classes needs each sample's class, and this data gives none: override "
        "sample_classes() in the plugin, or name the labels with --tensors.classes");
  }
}

// The samples' weights, which are 1 if the data gives none.
class Weights {
 public:
  explicit Weights(const SampleSource& data) : weights_(data.weights) {
    if (weights_.empty()) return;
    const auto bad = std::ranges::find_if(
        weights_, [](double weight) { return !std::isfinite(weight) || weight < 0; });
    if (bad != weights_.end()) {
      std::ostringstream text;
      text << data.describe(bad - weights_.begin()) << " has the weight " << *bad
           << ", but a weight must be finite and 0 or more";
      throw std::runtime_error(text.str());
    }
    const double largest = std::ranges::max(weights_);
    if (largest == 0) throw std::runtime_error("every training sample has the weight 0");
    shift_ = -std::ilogb(largest);
  }

  [[nodiscard]] KeySet drawable(const KeySet& keys) const {
    return weights_.empty() ? keys : keys.those_that([&](int64_t key) { return of(key) > 0; });
  }

  [[nodiscard]] double sum(const KeySet& keys) const {
    if (weights_.empty()) return static_cast<double>(keys.size());
    double total = 0;
    for (int64_t i = 0; i < keys.size(); ++i) total += of(keys[i]);
    return total;
  }

 private:
  // Scaled, so that no sum overflows.
  [[nodiscard]] double of(int64_t key) const { return std::ldexp(weights_[key], shift_); }

  std::span<const double> weights_;
  int shift_ = 0;
};

// Libraries may differ in the last bit of a power, which must not change the order.
double balanced(double size, double balance) {
  if (balance == 0) return size;
  constexpr int kBits = 24;
  int exponent = 0;
  const double fraction = std::frexp(std::pow(size, 1 - balance), &exponent);
  return std::ldexp(std::round(std::ldexp(fraction, kBits)), exponent - kBits);
}

std::vector<NamedKeys> sources_to_mix(const SamplerSettings& settings, const SampleSource& data) {
  std::vector<NamedKeys> sources{{"", KeySet(0, data.samples)}};
  if (settings.draws.mixes()) sources.assign(data.sources.begin(), data.sources.end());
  if (!settings.subset) return sources;
  std::vector<int64_t> chosen;
  PlainOrder(settings, data).for_each_member([&](int64_t key) { chosen.push_back(key); });
  std::ranges::sort(chosen);
  const KeySet subset(std::move(chosen));
  for (NamedKeys& source : sources) {
    source.keys = subset.those_that([&](int64_t key) { return source.keys.contains(key); });
  }
  return sources;
}

// Divides the source's share among its classes.
void add_classes(const Pool& source, std::span<const int32_t> classes, const Weights& weights,
                 double balance, std::vector<Pool>& pools) {
  std::map<int32_t, std::vector<int64_t>> members;
  for (int64_t i = 0; i < source.keys.size(); ++i) {
    members[classes[source.keys[i]]].push_back(source.keys[i]);
  }
  const size_t first = pools.size();
  double total = 0;
  for (auto& [label, keys] : members) {
    const KeySet set(std::move(keys));
    total += pools.emplace_back(source.source, set, balanced(weights.sum(set), balance)).share;
  }
  for (Pool& pool : std::span(pools).subspan(first)) pool.share *= source.share / total;
}

}  // namespace

std::vector<Pool> make_pools(const SamplerSettings& settings, const SampleSource& data) {
  const DrawSettings& draws = settings.draws;
  check_options(draws, data);
  const Weights weights(data);
  const std::vector<NamedKeys> sources = sources_to_mix(settings, data);
  const std::vector<double> mix = draws.mix ? read_mix(*draws.mix, sources) : std::vector<double>();

  std::vector<Pool> pools;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (draws.mix && mix[i] == 0) continue;
    Pool whole{.source = sources[i].name, .keys = weights.drawable(sources[i].keys)};
    if (whole.keys.size() == 0) {
      if (!draws.mix) continue;
      throw UsageError("--data.mix draws from '" + whole.source + "', which has no samples" +
                       (data.weights.empty() ? "" : " with a weight above 0") +
                       (settings.subset ? " in --data.subset" : "") +
                       ": give that source the weight 0 in --data.mix");
    }
    whole.share =
        draws.mix ? mix[i] : balanced(weights.sum(whole.keys), draws.balance_sources.value_or(0));
    if (draws.balance_classes) {
      add_classes(whole, data.classes, weights, *draws.balance_classes, pools);
    } else {
      pools.push_back(std::move(whole));
    }
  }
  if (pools.empty())
    throw UsageError("every sample that --data.subset chose has the weight 0: use a larger subset");
  return pools;
}

int64_t epoch_size(const SamplerSettings& settings, const std::vector<Pool>& pools) {
  int64_t members = 0;
  for (const Pool& pool : pools) members += pool.keys.size();
  return settings.draws.epoch_samples.value_or(members);
}

std::string describe_epoch(const std::vector<Pool>& pools, int64_t draws) {
  struct Part {
    int64_t members = 0;
    double share = 0;
  };
  Part all;
  std::map<std::string, Part> sources;
  for (const Pool& pool : pools) {
    for (Part* part : {&all, &sources[pool.source]}) {
      part->members += pool.keys.size();
      part->share += pool.share;
    }
  }
  std::ostringstream text;
  text << "an epoch draws " << draws << " samples from the " << all.members << " available"
       << std::setprecision(3);
  for (const auto& [name, part] : sources) {
    if (name.empty()) continue;
    const double due = static_cast<double>(draws) * part.share / all.share;
    text << "\n  " << name << ": " << std::llround(due) << " from " << part.members << " ("
         << due / static_cast<double>(part.members) << " passes)";
  }
  return text.str();
}

}  // namespace dshost
