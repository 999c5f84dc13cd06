// The weights that a model is about to get, and its own state that was saved with them. They are
// opened before the data, so that a vocabulary, say, is known when the data is read and the network
// is sized.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/model/model_weights.hpp"
#include "core/store/tensor_set.hpp"

namespace dshost {

class SavedWeights {
 public:
  SavedWeights(const Ranks& ranks, Services& services);

  // Offers DSH_SAVED_STATE. An empty `path` stands for a start from scratch.
  void open(store::TensorSet tensors, std::filesystem::path path);
  // Those of --init-from, if that is set.
  void open_initial(const StartConfig& config);
  // The state alone, of weights that another instance of the model has loaded.
  void open_state_of(const SavedWeights& other);

  // The model is built, so the service ends.
  void withdraw() { services_->erase(DSH_SAVED_STATE); }

  // Collective. Fills the model's weights. It is an error if the model has asked for state and
  // none came along.
  void load_into(const ModelWeights& weights, bool partial) const;

  // Sends LOAD to the model, if there is state.
  void send_state(Events& events, const Instance& model, int64_t step);

  // Lets go of the files, which retention spares for as long as they are held.
  void close() {
    tensors_ = {};
    lent_.clear();
  }

  [[nodiscard]] const Host& host() const { return ranks_->host(); }

 private:
  using StateService = Service<dsh_state, SavedWeights>;

  const at::Tensor* find(int32_t scope, const char* key);
  void get_tensor(int32_t scope, const char* key, dsh_tensor** tensor);
  void get_bytes(int32_t scope, const char* key, const void** data, uint64_t* length);

  const Ranks* ranks_;
  Services* services_;
  StateService service_;
  store::TensorSet tensors_;
  std::filesystem::path path_;
  std::map<std::string, at::Tensor> state_;
  bool wants_state_ = true;
  std::vector<at::Tensor> lent_;
  std::set<std::string> keys_asked_in_vain_;
};

// Points a dsh_state's reader at the bytes of a value, which is null if there is none.
void lend_bytes(dsh_tensor* value, const void** data, uint64_t* length);

}  // namespace dshost
