#include "core/loop/plugin_state.hpp"

#include <dshost/sdk/tensor.hpp>

#include "core/loop/tensors.hpp"

namespace dshost {
namespace {

class PluginState {
 public:
  explicit PluginState(Context& context, store::Snapshot& target)
      : context_(&context), target_(&target) {}

  PluginState(Context& context, const store::Checkpoint& source)
      : context_(&context), shared_(source.section(kSharedSection)) {
    if (source.info().world_size == context.run().world_size) own_ = source.section(kRanksSection);
  }

  void emit(int32_t type, const dsh_checkpoint& checkpoint, const Instance* only) {
    using StateService = Service<dsh_state, PluginState>;
    const StateService table(*this, context_->host,
                             {.size = DSH_STATE_SIZE,
                              .put_bytes = StateService::serve<&PluginState::put_bytes>,
                              .put_tensor = StateService::serve<&PluginState::put_tensor>,
                              .attach = StateService::serve<&PluginState::attach>,
                              .get_bytes = StateService::serve<&PluginState::get_bytes>,
                              .get_tensor = StateService::serve<&PluginState::get_tensor>});
    context_->events.emit({.type = type, .state = &table, .checkpoint = &checkpoint}, only);
  }

 private:
  [[nodiscard]] std::string full_key(int32_t scope, const char* key) const {
    const std::string name = context_->events.listener().scope + "/" + key;
    return scope == DSH_STATE_PER_RANK ? rank_key(context_->run().rank, name) : name;
  }

  [[nodiscard]] store::Snapshot& target() const {
    if (target_ == nullptr) throw std::logic_error("state can be written only in DSH_EVENT_SAVE");
    return *target_;
  }

  template <class MakeCopy>
  void put(int32_t scope, const char* key, const MakeCopy& make_copy) const {
    auto& sections = target().sections;
    if (scope == DSH_STATE_SHARED && !context_->leads()) return;
    auto& pieces = sections[scope == DSH_STATE_SHARED ? kSharedSection : kRanksSection];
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

  void attach(const char* name, const void* data, uint64_t length) const {
    auto& attachments = target().attachments;
    if (context_->leads()) attachments[name].assign(static_cast<const char*>(data), length);
  }

  void get_tensor(int32_t scope, const char* key, dsh_tensor** tensor) {
    if (target_ != nullptr) throw std::logic_error("state can be read only in DSH_EVENT_LOAD");
    const store::TensorSet& source = scope == DSH_STATE_SHARED ? shared_ : own_;
    *tensor = lend(lent_.emplace_back(read_tensor(source, full_key(scope, key))));
  }

  void get_bytes(int32_t scope, const char* key, const void** data, uint64_t* length) {
    dsh_tensor* found = nullptr;
    get_tensor(scope, key, &found);
    const std::string_view bytes = found != nullptr ? text_of(lent_.back()) : std::string_view();
    // An empty value is not a missing one, though an empty tensor has no address.
    *data = found != nullptr && bytes.empty() ? "" : bytes.data();
    *length = bytes.size();
  }

  Context* context_;
  store::Snapshot* target_ = nullptr;
  store::TensorSet shared_;
  store::TensorSet own_;
  std::vector<at::Tensor> lent_;
};

}  // namespace

std::string rank_key(int32_t rank, const std::string& key) {
  return std::to_string(rank) + "/" + key;
}

dsh_checkpoint describe_checkpoint(const store::CheckpointInfo& info,
                                   const std::filesystem::path& path) {
  return {.size = DSH_CHECKPOINT_SIZE,
          .reasons = info.reasons,
          .step = info.step,
          .path = path.c_str()};
}

void save_plugin_state(Context& context, const dsh_checkpoint& checkpoint,
                       store::Snapshot& snapshot) {
  PluginState(context, snapshot).emit(DSH_EVENT_SAVE, checkpoint, nullptr);
}

void load_plugin_state(Context& context, const store::Checkpoint& checkpoint,
                       const Instance* only) {
  PluginState(context, checkpoint)
      .emit(DSH_EVENT_LOAD, describe_checkpoint(checkpoint.info(), checkpoint.path()), only);
}

}  // namespace dshost
