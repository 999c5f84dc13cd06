#include "rank.hpp"

#include <torch/csrc/autograd/variable.h>

namespace bridge {
namespace {

using dshost::lend;

std::optional<at::Tensor> if_defined(at::Tensor tensor) {
  return tensor.defined() ? std::optional(std::move(tensor)) : std::nullopt;
}

std::vector<dsh_tensor*> lend_all(const std::vector<at::Tensor>& tensors) {
  std::vector<dsh_tensor*> handles;
  handles.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) handles.push_back(lend(tensor));
  return handles;
}

// Python code that the core calls back. Only text crosses the ABI, so its exception goes around.
class Callback {
 public:
  Callback(dshost::Host host, const py::function& function) : host_(host), function_(&function) {}

  template <class... Arguments>
  dsh_error* operator()(const Arguments&... arguments) {
    return host_.guard([&] {
      const py::gil_scoped_acquire locked;
      try {
        (*function_)(arguments...);
      } catch (const py::error_already_set& error) {
        raised_ = std::current_exception();
        throw std::runtime_error(error.what());
      }
    });
  }

  template <class Call>
  void within(const Call& call) const {
    try {
      call();
    } catch (const std::exception&) {
      if (raised_) std::rethrow_exception(raised_);
      throw;
    }
  }

 private:
  dshost::Host host_;
  const py::function* function_;
  std::exception_ptr raised_;
};

}  // namespace

void Rank::bind(py::module_& module) {
  py::class_<Rank> type(module, "Rank", py::module_local());
  bind_run(type);
  bind_weights(type);
  bind_steps(type);
  bind_state(type);
}

void Rank::bind_run(py::class_<Rank>& type) {
  type.def("place",
           [](const Rank& self) {
             const dsh_run& run = *self.run_;
             return std::tuple(run.command, run.rank, run.world_size, run.local_rank,
                               run.local_size, std::string(run.device), std::string(run.directory));
           })
      .def("output_folder",
           [](const Rank& self) { return self.host_.service<dsh_directory>(DSH_DIRECTORY).output; })
      .def("settings_json",
           [](const Rank& self) { return self.host_.table().settings_json(&self.host_.table()); })
      .def("setting",
           [](const Rank& self, const char* name) { return self.host_.setting<std::string>(name); })
      .def("resumes", [](const Rank& self) { return lent(self.loop).resumes != 0; })
      .def("store_address",
           [](const Rank& self) {
             const dsh_rendezvous& place = *lent(self.loop).rendezvous;
             return std::tuple(std::string(place.host), place.port, place.single_node != 0);
           })
      .def("steps_done", [](const Rank& self) { return self.run_->progress->step; })
      .def("info", [](const Rank& self, const std::string& text) { self.host_.info(text); })
      .def("warn", [](const Rank& self, const std::string& text) { self.host_.warn(text); })
      .def("note_inexact",
           [](const Rank& self, const std::string& reason) {
             self.call(self.loop, &dsh_loop::note_inexact, reason.c_str());
           })
      .def("log_metric",
           [](const Rank& self, const std::string& name, double sum, double weight) {
             self.host_.check(self.run_->log_metric(self.run_, name.c_str(), sum, weight));
           })
      .def("sum_over_ranks", [](const Rank& self, std::vector<double> values) {
        self.call(self.run_, &dsh_run::sum_over_ranks, values.data(), values.size());
        return values;
      });
}

void Rank::bind_weights(py::class_<Rank>& type) {
  type.def("add_weight",
           [](const Rank& self, const std::string& name, const at::Tensor& tensor, bool is_buffer,
              bool is_trained) {
             const uint32_t frozen = is_trained ? 0 : uint32_t{DSH_WEIGHT_FROZEN};
             const dsh_weight_spec spec{.size = DSH_WEIGHT_SPEC_SIZE,
                                        .flags = is_buffer ? uint32_t{DSH_WEIGHT_BUFFER} : frozen,
                                        .name = name.c_str(),
                                        .tensor = lend(tensor)};
             self.call(self.builder, &dsh_builder::add_weight, &spec);
           })
      .def("begin_unit",
           [](const Rank& self, const std::string& name) {
             int32_t unit = 0;
             self.call(self.builder, &dsh_builder::begin_unit, name.c_str(), &unit);
             return unit;
           })
      .def("end_unit", [](const Rank& self) { self.call(self.builder, &dsh_builder::end_unit); })
      .def("read_weight",
           [](const Rank& self, uint64_t index) {
             dsh_tensor* tensor = nullptr;
             self.call(self.weights(), &dsh_weights::read, index, &tensor);
             return dshost::adopt(tensor);
           })
      .def("read_slice",
           [](const Rank& self, uint64_t index) {
             dsh_tensor* tensor = nullptr;
             int64_t offset = 0;
             self.call(self.weights(), &dsh_weights::read_slice, index, &tensor, &offset);
             return std::tuple(if_defined(dshost::adopt(tensor)), offset);
           })
      .def("slice_gradient",
           [](const Rank& self, uint64_t index) {
             dsh_tensor* tensor = nullptr;
             self.host_.check(self.weights()->gradient(self.weights(), index, &tensor));
             return if_defined(dshost::adopt(tensor));
           })
      .def_static("unhook", [](const at::Tensor& parameter) {
        torch::autograd::impl::set_post_acc_grad_hooks(parameter, nullptr);
      });
}

void Rank::bind_steps(py::class_<Rank>& type) {
  type.def("enter",
           [](const Rank& self, const char* span) {
             self.host_.check(lent(self.loop).enter(self.loop, span));
           })
      .def("backward", &Rank::backward)
      .def("replay", &Rank::replay)
      .def("reduce",
           [](const Rank& self, std::optional<double> loss, double other_squares) {
             dsh_reduction reduction{.size = DSH_REDUCTION_SIZE,
                                     .has_loss = loss ? 1 : 0,
                                     .loss = loss.value_or(0),
                                     .other_squares = other_squares};
             self.call(self.loop, &dsh_loop::reduce, &reduction);
             return reduction.is_usable != 0;
           })
      .def("end_pass",
           [](const Rank& self, bool updated) {
             self.call(self.loop, &dsh_loop::end_pass, updated ? 1 : 0);
           })
      .def("loss_scale",
           [](const Rank& self) {
             return std::tuple(*lent(self.loop).loss_scale, *self.loop->updates_at_this_scale);
           })
      .def("set_loss_scale",
           [](const Rank& self, double scale, int64_t updates) {
             *lent(self.loop).loss_scale = scale;
             *self.loop->updates_at_this_scale = updates;
           })
      .def("enter_unit", [](const Rank& self,
                            int32_t unit) { self.call(self.loop, &dsh_loop::enter_unit, unit); })
      .def("leave_unit",
           [](const Rank& self, int32_t unit, const std::vector<at::Tensor>& outputs) {
             std::vector<dsh_tensor*> handles;
             handles.reserve(outputs.size());
             for (const at::Tensor& output : outputs) handles.push_back(dshost::hand_over(output));
             self.call(self.loop, &dsh_loop::leave_unit, unit, handles.data(), handles.size());
             std::ranges::for_each(handles, dshost::adopt);
           })
      .def("go_on", [](const Rank& self, bool has_more, bool may_stop) {
        int32_t stops = 0;
        self.call(self.loop, &dsh_loop::go_on, has_more ? 1 : 0, may_stop ? 1 : 0, &stops);
        return stops == 0;
      });
}

void Rank::bind_state(py::class_<Rank>& type) {
  // The optimizers and counters are among it, so it must not travel with the weights.
  const auto scope = [](bool per_rank) {
    return per_rank ? DSH_STATE_PER_RANK : DSH_STATE_TRAINING;
  };
  type.def("put_tensor",
           [scope](const Rank& self, bool per_rank, const std::string& key,
                   const at::Tensor& value) {
             self.call(self.state, &dsh_state::put_tensor, scope(per_rank), key.c_str(),
                       lend(value));
           })
      .def("get_tensor",
           [scope](const Rank& self, bool per_rank, const std::string& key) {
             dsh_tensor* tensor = nullptr;
             self.call(self.state, &dsh_state::get_tensor, scope(per_rank), key.c_str(), &tensor);
             return if_defined(dshost::borrow(tensor));
           })
      .def("put_incidental",
           [](const Rank& self, const std::string& key, const at::Tensor& value) {
             self.call(self.state, &dsh_state::put_tensor, DSH_STATE_INCIDENTAL, key.c_str(),
                       lend(value));
           })
      .def("get_incidental",
           [](const Rank& self, const std::string& key) {
             dsh_tensor* tensor = nullptr;
             self.call(self.state, &dsh_state::get_tensor, DSH_STATE_INCIDENTAL, key.c_str(),
                       &tensor);
             return if_defined(dshost::borrow(tensor));
           })
      .def("put_slice",
           [](const Rank& self, const std::string& key, uint64_t index, const at::Tensor& value) {
             self.call(self.state, &dsh_state::put_slice, key.c_str(), index, lend(value));
           })
      .def("get_slice", [](const Rank& self, const std::string& key, uint64_t index) {
        dsh_tensor* tensor = nullptr;
        self.call(self.state, &dsh_state::get_slice, key.c_str(), index, &tensor);
        return if_defined(dshost::borrow(tensor));
      });
}

void Rank::backward(bool last, bool overlaps, const py::function& run) const {
  Callback callback(host_, run);
  callback.within([&] {
    call(
        loop, &dsh_loop::backward, last ? 1 : 0, overlaps ? 1 : 0,
        +[](void* context) { return (*static_cast<Callback*>(context))(); },
        static_cast<void*>(&callback));
  });
}

void Rank::replay(const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& outputs,
                  const py::function& queue) const {
  std::pair<Callback, size_t> context{Callback(host_, queue), inputs.size()};
  const std::vector<dsh_tensor*> input_handles = lend_all(inputs);
  const std::vector<dsh_tensor*> output_handles = lend_all(outputs);
  const dsh_replayable work{.size = DSH_REPLAYABLE_SIZE,
                            .input_count = inputs.size(),
                            .inputs = input_handles.data(),
                            .output_count = outputs.size(),
                            .outputs = output_handles.data(),
                            .queue =
                                [](void* held, dsh_tensor* const* tensors) {
                                  auto& [callback, count] = *static_cast<decltype(context)*>(held);
                                  return callback(dshost::borrow_all({tensors, count}));
                                },
                            .context = &context};
  context.first.within([&] { call(loop, &dsh_loop::replay, &work); });
}

}  // namespace bridge
