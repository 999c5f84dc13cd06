#include "core/model/saved_weights.hpp"

#include <dshost/sdk/tensor.hpp>

#include "core/model/weight_files.hpp"
#include "core/run/tensors.hpp"
#include "core/store/model_state.hpp"

namespace dshost {
namespace {

template <class... Arguments>
dsh_error* refuse_to_write(const dsh_state* table, Arguments... /*arguments*/) {
  return Service<dsh_state, SavedWeights>::owner(table).host().table().make_error(
      DSH_ERROR_FAILURE, "state can be written only in DSH_EVENT_SAVE");
}

dsh_error* get_no_slice(const dsh_state* /*table*/, const char* /*key*/, uint64_t /*weight*/,
                        dsh_tensor** tensor) {
  *tensor = nullptr;
  return nullptr;
}

}  // namespace

SavedWeights::SavedWeights(const Ranks& ranks, Services& services)
    : ranks_(&ranks),
      services_(&services),
      service_(*this, ranks.host(),
               {.size = DSH_STATE_SIZE,
                .put_bytes = refuse_to_write,
                .put_tensor = refuse_to_write,
                .attach = refuse_to_write,
                .get_bytes = StateService::serve<&SavedWeights::get_bytes>,
                .get_tensor = StateService::serve<&SavedWeights::get_tensor>,
                .put_slice = refuse_to_write,
                .get_slice = get_no_slice}) {}

void SavedWeights::open(store::TensorSet tensors, std::filesystem::path path) {
  tensors_ = std::move(tensors);
  path_ = std::move(path);
  for (const auto& [name, info] : tensors_.tensors()) {
    if (!name.starts_with(store::kModelStatePrefix)) continue;
    state_[name.substr(store::kModelStatePrefix.size())] = read_tensor(tensors_, name);
  }
  service_.offer(*services_, DSH_SAVED_STATE);
}

void SavedWeights::open_initial(const StartConfig& config) {
  if (!config.init_from) return open({}, {});
  open(store::open_weights(*config.init_from), *config.init_from);
  wants_state_ = !config.init_fresh_state;
  if (!wants_state_) state_.clear();
}

void SavedWeights::open_state_of(const SavedWeights& other) {
  open({}, other.path_);
  state_ = other.state_;
}

void SavedWeights::load_into(const ModelWeights& weights, bool partial) const {
  if (path_.empty()) return;
  if (wants_state_ && state_.empty() && !keys_asked_in_vain_.empty()) {
    throw UsageError(path_.string() + " holds weights, but not the state that the model saves " +
                     "with them ('" + c10::Join("', '", keys_asked_in_vain_) +
                     "'). To let the model build that state anew, although the weights may not "
                     "match it, pass --init-from with --init-fresh-state");
  }
  if (partial && !state_.empty()) {
    ranks_->warn_once("the model's saved state, such as a vocabulary, is also taken from " +
                      path_.string() + "; pass --init-fresh-state to build it anew");
  }
  load_weights(*ranks_, weights, tensors_, path_, partial);
  host().info("weights from " + path_.string());
}

void SavedWeights::send_state(Events& events, const Instance& model, int64_t step) {
  if (state_.empty()) return;
  const dsh_checkpoint source{.size = DSH_CHECKPOINT_SIZE,
                              .reasons = DSH_REQUEST_WEIGHTS_ONLY,
                              .step = step,
                              .path = path_.c_str()};
  events.emit({.type = DSH_EVENT_LOAD, .state = &service_, .checkpoint = &source}, &model);
}

// A copy, since a model may keep the tensor and change it.
void SavedWeights::get_tensor(int32_t scope, const char* key, dsh_tensor** tensor) {
  const at::Tensor* value = find(scope, key);
  *tensor = value != nullptr ? lend(lent_.emplace_back(snapshot_of(*value))) : nullptr;
}

void SavedWeights::get_bytes(int32_t scope, const char* key, const void** data, uint64_t* length) {
  const at::Tensor* value = find(scope, key);
  lend_bytes(value != nullptr ? lend(*value) : nullptr, data, length);
}

const at::Tensor* SavedWeights::find(int32_t scope, const char* key) {
  if (scope != DSH_STATE_SHARED) return nullptr;
  if (const auto found = state_.find(key); found != state_.end()) return &found->second;
  keys_asked_in_vain_.insert(key);
  return nullptr;
}

void lend_bytes(dsh_tensor* value, const void** data, uint64_t* length) {
  const std::string_view bytes = value != nullptr ? text_of(borrow(value)) : std::string_view();
  // An empty value is not a missing one, though an empty tensor has no address.
  *data = value != nullptr && bytes.empty() ? "" : bytes.data();
  *length = bytes.size();
}

}  // namespace dshost
