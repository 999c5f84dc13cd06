// The base of an optimizer.
#pragma once

#include <dshost/optimizer.h>

#include <dshost/sdk/plugin.hpp>
#include <dshost/sdk/tensor.hpp>
#include <string>
#include <vector>

namespace dshost {

// dsh_update with tensors in place of handles.
struct Update {
  double rate;
  bool decay;
  int64_t number;
  std::vector<at::Tensor> values;
  std::vector<at::Tensor> gradients;
  std::vector<std::vector<at::Tensor>> slots;  // by slot, then by slice
};

class Optimizer : public Plugin {
 public:
  using Plugin::Plugin;

  virtual void update(const Update& update) = 0;

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_optimizer kTable{.size = DSH_OPTIMIZER_SIZE,
                                          .slot_name =
                                              [](void* self, uint64_t slot) {
                                                const auto& names = as<Optimizer>(self).slot_names_;
                                                return slot < names.size() ? names[slot].c_str()
                                                                           : nullptr;
                                              },
                                          .update = forward<&Optimizer::apply>};
    return id == DSH_OPTIMIZER ? &kTable : Plugin::find_interface(id);
  }

 protected:
  // Asks for a state tensor beside each slice. Call it from the constructor.
  void add_slot(std::string name) { slot_names_.push_back(std::move(name)); }

 private:
  void apply(const dsh_update* table) {
    Update tensors{.rate = table->rate,
                   .decay = table->decay != 0,
                   .number = table->number,
                   .values = borrow_all({table->values, table->count}),
                   .gradients = borrow_all({table->gradients, table->count})};
    for (size_t slot = 0; slot < slot_names_.size(); ++slot) {
      tensors.slots.push_back(borrow_all({table->slots + slot * table->count, table->count}));
    }
    update(tensors);
  }

  std::vector<std::string> slot_names_;
};

}  // namespace dshost
