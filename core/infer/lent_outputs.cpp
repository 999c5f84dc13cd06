#include "core/infer/lent_outputs.hpp"

#include "core/loop/predictions.hpp"
#include "core/run/tensors.hpp"

namespace dshost {
namespace {

class LentOutputs final : public dsh_outputs {
 public:
  explicit LentOutputs(Outputs outputs) : outputs_(std::move(outputs)) {
    for (auto& [name, tensor] : outputs_.tensors) {
      // A copy, since the model may reuse the memory in its next call.
      const bool is_narrow = c10::isReducedFloatingType(tensor.scalar_type());
      tensor = snapshot_of(is_narrow ? tensor.to(at::kFloat) : tensor);
      add(name, dtype_name(tensor.scalar_type()), tensor.sizes(), tensor.const_data_ptr());
    }
    lists_.reserve(outputs_.texts.size());
    for (const auto& [name, texts] : outputs_.texts) {
      TextList& list = lists_.emplace_back(TextList{.count = std::ssize(texts)});
      for (const std::string& text : texts) list.starts.push_back(text.c_str());
      add(name, "TEXT", list.count, static_cast<const void*>(list.starts.data()));
    }
  }

 private:
  struct TextList {
    int64_t count;
    std::vector<const char*> starts;
  };

  void add(const std::string& name, const char* dtype, at::IntArrayRef shape, const void* data) {
    arrays.push_back({DSH_NAMED_ARRAY_SIZE, name.c_str(), dtype, shape.size(), shape.data(), data});
  }

  Outputs outputs_;
  std::vector<TextList> lists_;
};

}  // namespace

std::unique_ptr<dsh_outputs> lend_outputs(Outputs outputs) {
  require_some(outputs);
  return std::make_unique<LentOutputs>(std::move(outputs));
}

}  // namespace dshost
