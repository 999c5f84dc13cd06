#include "core/model/weight_files.hpp"

#include <dshost/pretrained.h>

#include <array>
#include <cmath>
#include <dshost/sdk/tensor.hpp>
#include <set>
#include <sstream>

#include "core/run/tensors.hpp"
#include "core/store/digest.hpp"
#include "core/store/model_state.hpp"

namespace dshost {
namespace {

constexpr const char* kHashOfUnsaved = "frozen_weights_hash";

std::string first_part(const std::string& name) { return name.substr(0, name.find('.') + 1); }

// Hugging Face saves a model with or without its head's prefix ("transformer."), and wrappers add
// their own ("model.", "module."). When no name matches as it is, one such prefix is bridged.
class NameBridge {
 public:
  NameBridge(const ModelWeights& weights, const store::TensorSet& source) : source_(&source) {
    if (matches(weights) > 0) return;
    std::set<std::pair<std::string, std::string>> candidates;
    for (const Weight& weight : weights.all()) candidates.emplace(first_part(weight.name()), "");
    for (const auto& [name, info] : source.tensors()) candidates.emplace("", first_part(name));

    // Most weights must agree, or a stray "weight" and "bias" would pass for some layer's.
    size_t most = weights.all().size() / 2;
    std::pair<std::string, std::string> best;
    for (const auto& candidate : candidates) {
      std::tie(ours_, theirs_) = candidate;
      if (matches(weights) <= most) continue;
      most = matches(weights);
      best = candidate;
    }
    std::tie(ours_, theirs_) = best;
  }

  // The source's names for a weight.
  [[nodiscard]] std::vector<std::string> find(const Weight& weight) const {
    std::vector<std::string> found;
    for (const std::string& name : weight.names) {
      std::string theirs = name.starts_with(ours_) ? theirs_ + name.substr(ours_.size()) : name;
      if (source_->tensors().contains(theirs)) found.push_back(std::move(theirs));
    }
    return found;
  }

  [[nodiscard]] std::string description() const {
    if (!ours_.empty()) return " with '" + ours_ + "' put before its names";
    return theirs_.empty() ? "" : " without the '" + theirs_ + "' before its names";
  }

 private:
  [[nodiscard]] size_t matches(const ModelWeights& weights) const {
    return std::ranges::count_if(weights.all(),
                                 [&](const Weight& weight) { return !find(weight).empty(); });
  }

  const store::TensorSet* source_;
  std::string ours_;
  std::string theirs_;
};

// Buffers that PyTorch or `transformers` saves, or once did, and that nothing learns.
bool is_bookkeeping(const std::string& name, const store::TensorInfo& info) {
  const bool is_causal_mask = name.ends_with(".bias") && info.shape.size() == 4 &&
                              info.shape[0] == 1 && info.shape[1] == 1 &&
                              info.shape[2] == info.shape[3] && info.shape[2] > 1;
  return is_causal_mask || name == kHashOfUnsaved ||
         std::ranges::any_of(
             std::array{".masked_bias", ".position_ids", ".inv_freq", ".num_batches_tracked"},
             [&](const char* ending) { return name.ends_with(ending); });
}

template <class Names>
std::string listing(const char* heading, const Names& names) {
  constexpr size_t kMostShown = 12;
  if (names.empty()) return "";
  std::string text = c10::str("\n  ", heading, " (", names.size(), "):");
  size_t shown = 0;
  for (const std::string& name : names) {
    if (shown++ == kMostShown) return text + ", ...";
    text += (shown == 1 ? " " : ", ") + name;
  }
  return text;
}

std::optional<Interface<dsh_pretrained>> pretrained_of(const ModelWeights& weights) {
  auto found = find_interface<dsh_pretrained>(weights.model().instance(), DSH_PRETRAINED);
  return found && found->ask(&dsh_pretrained::path) != nullptr ? found : std::nullopt;
}

int32_t origin_of(const ModelWeights& weights, const Weight& weight) {
  const auto pretrained = pretrained_of(weights);
  return pretrained ? pretrained->ask(&dsh_pretrained::origin, weight.info.name) : DSH_ORIGIN_MODEL;
}

// The source's name for each weight that it should have and that fits, by the weight's number.
std::map<size_t, std::string> match_weights(const Ranks& ranks, const ModelWeights& weights,
                                            const store::TensorSet& source,
                                            const std::string& origin, bool partial,
                                            int32_t absent_origin, const char* advice) {
  const NameBridge bridge(weights, source);
  std::vector<std::string> missing;
  std::vector<std::string> misshapen;
  std::set<std::string> extra;
  for (const auto& [name, info] : source.tensors()) {
    if (!is_bookkeeping(name, info) && !name.starts_with(store::kModelStatePrefix))
      extra.insert(name);
  }

  std::map<size_t, std::string> fitting;
  for (size_t index = 0; index < weights.all().size(); ++index) {
    const Weight& weight = weights.all()[index];
    if (origin_of(weights, weight) == absent_origin) continue;
    const std::vector<std::string> names = bridge.find(weight);
    for (const std::string& name : names) extra.erase(name);
    if (names.empty()) {
      missing.push_back(weight.name());
    } else if (const auto& shape = source.tensors().at(names.front()).shape;
               shape != weight.shape) {
      misshapen.push_back(c10::str(weight.name(), " is ", at::IntArrayRef(shape), " there and ",
                                   at::IntArrayRef(weight.shape), " here"));
    } else {
      fitting[index] = names.front();
    }
  }

  const std::string faults =
      listing("missing", missing) + listing("misshapen", misshapen) + listing("extra", extra);
  if (!faults.empty() && (!partial || fitting.empty())) {
    throw UsageError(origin + " does not fit this model:" + faults + "\n" + advice);
  }
  if (!faults.empty()) ranks.warn_once(origin + " differs from this model:" + faults);
  ranks.host().debug("reading " + origin + bridge.description());
  return fitting;
}

void read_weight(const ModelWeights& weights, size_t index, const store::TensorSet& source,
                 const std::string& name) {
  const dsh_slice* slice = weights.all()[index].slice;
  if (slice != nullptr) read_into(source, name, slice->offset, borrow(slice->values));
  weights.announce_written(index);
}

// Of the tensors and not their files, which may be split anew. The ranks take turns.
std::string hash_tensors(const Ranks& ranks, const store::TensorSet& source,
                         const std::vector<std::string>& names) {
  std::string mine;
  for (size_t i = ranks.rank(); i < names.size(); i += ranks.size()) {
    Digest digest;
    digest.add(std::as_bytes(std::span(names[i])));
    digest.add(bytes_of(read_tensor(source, names[i])));
    mine += digest.text() + " ";
  }
  std::set<std::string> all;
  for (const std::string& text : ranks.gather(mine)) {
    std::istringstream words(text);
    for (std::string word; words >> word;) all.insert(word);
  }
  Digest digest;
  for (const std::string& word : all) digest.add(std::as_bytes(std::span(word)));
  return digest.text();
}

void require_same_unsaved(const Ranks& ranks, const ModelWeights& weights,
                          const store::TensorSet& source, const std::string& origin, bool partial) {
  const at::Tensor theirs = read_tensor(source, kHashOfUnsaved);
  const std::string& ours = weights.hash_of_unsaved();
  if (!theirs.defined() || ours.empty() || text_of(theirs) == ours) return;
  const std::string fault = origin + " was trained with other frozen weights than those in " +
                            pretrained_of(weights).value().ask(&dsh_pretrained::path);
  if (!partial) {
    throw UsageError(fault + ". Put the earlier ones back, or begin a new run with --init-from " +
                     "and --init-partial");
  }
  ranks.warn_once(fault);
}

}  // namespace

void name_unsaved_weights(const ModelWeights& weights, std::vector<store::Piece>& pieces) {
  if (weights.hash_of_unsaved().empty()) return;
  pieces.push_back(piece_of(kHashOfUnsaved, tensor_of(weights.hash_of_unsaved())));
}

bool is_saved(const ModelWeights& weights, const Weight& weight) {
  return origin_of(weights, weight) != DSH_ORIGIN_FILES_ONLY;
}

void load_weights(const Ranks& ranks, const ModelWeights& weights, const store::TensorSet& source,
                  const std::string& origin, bool partial) {
  require_same_unsaved(ranks, weights, source, origin, partial);
  const char* advice =
      "Check the --model.* options; --init-from with --init-partial loads only the weights that "
      "fit.";
  for (const auto& [index, name] :
       match_weights(ranks, weights, source, origin, partial, DSH_ORIGIN_FILES_ONLY, advice)) {
    read_weight(weights, index, source, name);
  }
}

void load_pretrained_weights(const Ranks& ranks, Events& events, ModelWeights& weights,
                             bool saved_ones_follow) {
  const auto pretrained = pretrained_of(weights);
  if (!pretrained) return;
  events.enter(Activity::kRestoring);
  const std::string path = pretrained->ask(&dsh_pretrained::path);
  const store::TensorSet source = store::open_weights(path);
  std::vector<std::string> unsaved;
  for (const auto& [index, name] : match_weights(
           ranks, weights, source, path, /*partial=*/false, DSH_ORIGIN_MODEL,
           "These weights belong to another architecture than the model's settings describe.")) {
    const Weight& weight = weights.all()[index];
    if (!is_saved(weights, weight) && weight.pass != DSH_NO_PASS) {
      throw std::logic_error("'" + weight.name() + "' is trained, so checkpoints must hold it");
    }
    if (!saved_ones_follow || !is_saved(weights, weight)) read_weight(weights, index, source, name);
    if (!is_saved(weights, weight)) unsaved.push_back(name);
  }
  if (!unsaved.empty()) weights.set_hash_of_unsaved(hash_tensors(ranks, source, unsaved));
}

// A plain loop, since ATen would start a second team of threads beside the training's.
void refuse_non_finite(const Weight& weight, const at::Tensor& copy) {
  if (copy.scalar_type() != at::kFloat) return;
  // A mask may hold infinities on purpose.
  const bool allows_infinity = weight.pass == DSH_NO_PASS;
  const auto is_bad = [&](float x) { return allows_infinity ? std::isnan(x) : !std::isfinite(x); };
  if (std::ranges::any_of(std::span(copy.const_data_ptr<float>(), copy.numel()), is_bad)) {
    throw std::runtime_error("the weight '" + weight.name() + "' is not finite");
  }
}

void export_weights(const Ranks& ranks, const ModelWeights& weights,
                    std::vector<store::Piece> state, const std::filesystem::path& path,
                    const nlohmann::json& settings) {
  const auto fetch = [&](size_t index) {
    const at::Tensor whole = weights.read(index).cpu();
    refuse_non_finite(weights.all()[index], whole);
    return shared_bytes_of(whole);
  };
  std::vector<store::Piece> pieces;
  for (size_t index = 0; index < weights.all().size(); ++index) {
    const Weight& weight = weights.all()[index];
    if (!is_saved(weights, weight)) continue;
    // A tied weight goes under each of its names, as a strict load_state_dict demands.
    for (const std::string& name : weight.names) {
      pieces.push_back({.name = name,
                        .dtype = dtype_name(weight.tensor.scalar_type()),
                        .shape = weight.shape,
                        .elements = weight.info.elements,
                        .fetch = [&, index] { return fetch(index); }});
    }
  }
  if (ranks.leads()) {
    name_unsaved_weights(weights, pieces);
    std::ranges::move(state, std::back_inserter(pieces));
    store::replace_with_tensors(path, std::move(pieces), store::model_settings_text(settings));
  } else {
    store::sort_for_writing(pieces);
    for (const store::Piece& piece : pieces) piece.fetch();
  }
}

std::string hash_weights(const ModelWeights& weights) {
  Digest digest;
  for (size_t index = 0; index < weights.all().size(); ++index) {
    if (!is_saved(weights, weights.all()[index])) continue;
    digest.add(std::as_bytes(std::span(weights.all()[index].name())));
    digest.add(shared_bytes_of(weights.read(index)).view);
  }
  return digest.text();
}

}  // namespace dshost
