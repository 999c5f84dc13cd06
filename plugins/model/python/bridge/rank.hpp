// The run as Python sees it. dshost/trainer/rank.py describes each call.
#pragma once

#include <dshost/directory.h>
#include <dshost/model.h>
#include <dshost/routine.h>
#include <torch/csrc/utils/pybind.h>

#include <dshost/sdk/tensor.hpp>
#include <optional>
#include <string>
#include <vector>

namespace bridge {

namespace py = pybind11;

class Rank {
 public:
  explicit Rank(dshost::Host host) : host_(host), run_(&host.service<dsh_run>(DSH_RUN)) {}

  static void bind(py::module_& module);

  // Each is set for as long as the ABI lends it.
  const dsh_loop* loop = nullptr;
  const dsh_builder* builder = nullptr;
  const dsh_state* state = nullptr;

 private:
  template <class Table>
  static const Table& lent(const Table* table) {
    if (table == nullptr)
      throw std::logic_error(
          "this call needs a dshost service that is not available in this phase of the run");
    return *table;
  }

  // Other threads need the interpreter meanwhile, and autograd refuses to run while it is held.
  template <class Table, class Function, class... Arguments>
  void call(const Table* table, Function Table::* function, Arguments... arguments) const {
    const Table& held = lent(table);
    const py::gil_scoped_release unlocked;
    host_.check((held.*function)(table, arguments...));
  }

  [[nodiscard]] const dsh_weights* weights() const {
    return &host_.service<dsh_weights>(DSH_WEIGHTS);
  }

  static void bind_run(py::class_<Rank>& type);
  static void bind_weights(py::class_<Rank>& type);
  static void bind_steps(py::class_<Rank>& type);
  static void bind_state(py::class_<Rank>& type);
  void backward(bool last, bool overlaps, const py::function& run) const;
  void replay(const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& outputs,
              const py::function& queue) const;

  dshost::Host host_;
  const dsh_run* run_;
};

}  // namespace bridge
