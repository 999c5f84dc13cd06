#include "core/resume/plugin_state.hpp"

#include <dshost/sdk/tensor.hpp>
#include <map>
#include <optional>
#include <set>

#include "core/model/saved_weights.hpp"
#include "core/resume/sections.hpp"
#include "core/resume/slice_state.hpp"
#include "core/run/tensors.hpp"
#include "core/store/model_state.hpp"

namespace dshost {
namespace {

constexpr const char* kReadOnlyInLoad = "state can be read only in DSH_EVENT_LOAD";

const char* section_for(int32_t scope) {
  switch (scope) {
    case DSH_STATE_SHARED:
    case DSH_STATE_TRAINING:
      return kSharedSection;
    case DSH_STATE_PER_RANK:
      return kRanksSection;
    case DSH_STATE_INCIDENTAL:
      return kIncidentalSection;
    default:
      throw std::invalid_argument(c10::str(scope, " is not one of the DSH_STATE_* scopes"));
  }
}

class PluginState {
 public:
  PluginState(const Ranks& ranks, Events& events, const ModelWeights& weights,
              store::Snapshot& target)
      : ranks_(&ranks), events_(&events), weights_(&weights), target_(&target) {}

  PluginState(const Ranks& ranks, Events& events, const ModelWeights& weights,
              const store::Checkpoint& source)
      : ranks_(&ranks),
        events_(&events),
        weights_(&weights),
        is_from_1_0_(store::is_from_1_0(source)),
        slices_(std::in_place, ranks, weights, source, kSharedSection) {
    for (const char* section : {kSharedSection, kIncidentalSection}) {
      sources_[section] = source.section(section);
    }
    if (source.info().world_size == ranks.size()) {
      sources_[kRanksSection] = source.section(kRanksSection);
    }
  }

  void emit(int32_t type, const dsh_checkpoint& checkpoint, const Instance* only) {
    using StateService = Service<dsh_state, PluginState>;
    const StateService table(*this, ranks_->host(),
                             {.size = DSH_STATE_SIZE,
                              .put_bytes = StateService::serve<&PluginState::put_bytes>,
                              .put_tensor = StateService::serve<&PluginState::put_tensor>,
                              .attach = StateService::serve<&PluginState::attach>,
                              .get_bytes = StateService::serve<&PluginState::get_bytes>,
                              .get_tensor = StateService::serve<&PluginState::get_tensor>,
                              .put_slice = StateService::serve<&PluginState::put_slice>,
                              .get_slice = StateService::serve<&PluginState::get_slice>});
    events_->emit({.type = type, .state = &table, .checkpoint = &checkpoint}, only);
  }

  // Collective. A tensor with a piece missing would make its whole section unreadable.
  void check_slices_are_complete() const {
    using nlohmann::json;
    for (const std::string& theirs : ranks_->gather(json(slices_put_).dump())) {
      for (const auto& [key, indices] : json::parse(theirs).get<SlicesPut>()) {
        for (const uint64_t index : indices) require_slice(key, index);
      }
    }
  }

 private:
  using SlicesPut = std::map<std::string, std::set<uint64_t>>;  // the weights, by full key

  void require_slice(const std::string& key, uint64_t index) const {
    const Weight& weight = weights_->at(index);
    const auto own = slices_put_.find(key);
    if (weight.slice == nullptr || (own != slices_put_.end() && own->second.contains(index)))
      return;
    throw std::runtime_error("another rank put the state '" + key + "' for its slice of '" +
                             weight.name() + "', and this one did not; the plugin must call " +
                             "put_slice on every rank that has a slice");
  }

  [[nodiscard]] std::string full_key(int32_t scope, const char* key) const {
    const std::string name =
        events_->listener().scope + (scope == DSH_STATE_TRAINING ? ":training/" : "/") + key;
    return scope == DSH_STATE_PER_RANK ? rank_key(ranks_->rank(), name) : name;
  }

  [[nodiscard]] store::Snapshot& target() const {
    if (target_ == nullptr) throw std::logic_error("state can be written only in DSH_EVENT_SAVE");
    return *target_;
  }

  template <class MakeCopy>
  void put(int32_t scope, const char* key, const MakeCopy& make_copy) const {
    auto& sections = target().sections;
    auto& pieces = sections[section_for(scope)];
    if (scope != DSH_STATE_PER_RANK && !ranks_->leads()) return;
    const std::string name = full_key(scope, key);
    std::erase_if(pieces, [&](const store::Piece& piece) { return piece.name == name; });
    pieces.push_back(piece_of(name, make_copy()));
  }

  void put_bytes(int32_t scope, const char* key, const void* data, uint64_t length) const {
    put(scope, key, [&] { return tensor_of({static_cast<const std::byte*>(data), length}); });
  }

  void put_tensor(int32_t scope, const char* key, dsh_tensor* tensor) const {
    if (tensor == nullptr)
      throw std::invalid_argument(c10::str("the state '", key, "' is undefined"));
    put(scope, key, [&] { return snapshot_of(borrow(tensor)); });
  }

  // A model's slices serve training alone, and must not pass for what goes with its weights.
  [[nodiscard]] std::string slice_key(const char* key, const Weight& weight) const {
    const bool is_models = events_->listener().kind == "model" && !is_from_1_0_;
    return full_key(is_models ? DSH_STATE_TRAINING : DSH_STATE_SHARED, key) + "/" + weight.name();
  }

  void put_slice(const char* key, uint64_t index, dsh_tensor* tensor) {
    const SliceWriter writer(*ranks_, *weights_, target(), kSharedSection);
    const Weight& weight = weights_->at(index);
    if (tensor == nullptr && weight.slice == nullptr) return;
    const std::string name = slice_key(key, weight);
    if (tensor == nullptr) throw std::invalid_argument("the state '" + name + "' is undefined");
    weight.check_fits_slice(borrow(tensor));
    if (!slices_put_[full_key(DSH_STATE_SHARED, key)].insert(index).second) {
      throw std::invalid_argument("the state '" + name + "' was put twice");
    }
    writer.put(name, weight, borrow(tensor));
  }

  void get_slice(const char* key, uint64_t index, dsh_tensor** tensor) {
    if (!slices_) throw std::logic_error(kReadOnlyInLoad);
    const Weight& weight = weights_->at(index);
    const std::string name = slice_key(key, weight);
    *tensor = nullptr;
    if (weight.slice == nullptr || !slices_->contains(name)) return;
    const at::Tensor like = borrow(weight.slice->values);
    lent_.push_back(
        like.new_empty(like.sizes(), at::device(at::kCPU).dtype(slices_->type_of(name))));
    slices_->read(name, weight, lent_.back());
    *tensor = lend(lent_.back());
  }

  void attach(const char* name, const void* data, uint64_t length) const {
    auto& attachments = target().attachments;
    if (ranks_->leads()) attachments[name].assign(static_cast<const char*>(data), length);
  }

  void get_tensor(int32_t scope, const char* key, dsh_tensor** tensor) {
    if (target_ != nullptr) throw std::logic_error(kReadOnlyInLoad);
    const store::TensorSet& source = sources_[section_for(scope)];
    *tensor = lend(lent_.emplace_back(read_tensor(source, full_key(scope, key))));
  }

  void get_bytes(int32_t scope, const char* key, const void** data, uint64_t* length) {
    dsh_tensor* found = nullptr;
    get_tensor(scope, key, &found);
    lend_bytes(found, data, length);
  }

  const Ranks* ranks_;
  Events* events_;
  const ModelWeights* weights_;
  store::Snapshot* target_ = nullptr;
  bool is_from_1_0_ = false;
  SlicesPut slices_put_;
  std::map<std::string, store::TensorSet> sources_;  // by section
  std::optional<SliceReader> slices_;
  std::vector<at::Tensor> lent_;
};

}  // namespace

dsh_checkpoint describe_checkpoint(const store::CheckpointInfo& info,
                                   const std::filesystem::path& path) {
  return {.size = DSH_CHECKPOINT_SIZE,
          .reasons = info.reasons,
          .step = info.step,
          .path = path.c_str()};
}

void save_plugin_state(const Ranks& ranks, Events& events, const ModelWeights& weights,
                       const dsh_checkpoint& checkpoint, store::Snapshot& snapshot) {
  PluginState state(ranks, events, weights, snapshot);
  state.emit(DSH_EVENT_SAVE, checkpoint, nullptr);
  state.check_slices_are_complete();
}

std::vector<store::Piece> collect_model_state(const Ranks& ranks, Events& events,
                                              const ModelWeights& weights, int64_t step,
                                              const std::filesystem::path& file) {
  const store::CheckpointInfo info{.step = step,
                                   .reasons = DSH_REQUEST_SAVE_FINAL | DSH_REQUEST_WEIGHTS_ONLY};
  store::Snapshot snapshot;
  PluginState state(ranks, events, weights, snapshot);
  state.emit(DSH_EVENT_SAVE, describe_checkpoint(info, file), &weights.model().instance());
  std::vector<store::Piece> pieces;
  for (store::Piece& piece : snapshot.sections[kSharedSection]) {
    if (!piece.name.starts_with(store::kModelScopePrefix)) continue;
    piece.name.replace(0, store::kModelScopePrefix.size(), store::kModelStatePrefix);
    pieces.push_back(std::move(piece));
  }
  return pieces;
}

void load_plugin_state(const Ranks& ranks, Events& events, const ModelWeights& weights,
                       const store::Checkpoint& checkpoint, const Instance* only) {
  PluginState(ranks, events, weights, checkpoint)
      .emit(DSH_EVENT_LOAD, describe_checkpoint(checkpoint.info(), checkpoint.path()), only);
}

}  // namespace dshost
