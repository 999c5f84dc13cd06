#include "core/step/step_trace.hpp"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <mutex>
#include <span>

namespace dshost {
namespace {

template <class Number>
void append(std::string& text, Number number) {
  std::array<char, 32> digits{};
  text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
}

// A number that is given where a tensor is due arrives as a CPU tensor, and a GPU's kernels take
// any CPU scalar by value. Integer ones are left out: attention keeps its random offset in one.
void describe(const at::Tensor& tensor, bool beside_a_gpu, std::string& text) {
  const bool is_host_number =
      tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
      (beside_a_gpu && tensor.is_cpu() && tensor.dim() == 0 && tensor.is_floating_point());
  if (is_host_number && !tensor.is_complex()) return append(text, tensor.item<double>());
  text.append(c10::toString(tensor.scalar_type())).push_back('[');
  for (int64_t i = 0; i < tensor.dim() && !tensor.is_nested(); ++i) {
    if (i > 0) text += ", ";
    append(text, tensor.size(i));
  }
  text += ']';
}

void describe(const c10::IValue& value, bool beside_a_gpu, std::string& text) {
  if (value.isTensor() && value.toTensor().defined()) {
    describe(value.toTensor(), beside_a_gpu, text);
  } else if (value.isDouble()) {
    append(text, value.toDouble());
  } else if (value.isInt()) {
    append(text, value.toInt());
  } else if (value.isBool()) {
    text += value.toBool() ? "true" : "false";
  } else if (value.isString()) {
    text += value.toStringRef();
  } else if (value.isList()) {
    text += '[';
    for (const c10::IValue& item : value.toListRef()) {
      if (text.back() != '[') text += ", ";
      describe(item, beside_a_gpu, text);
    }
    text += ']';
  } else {
    text += '_';
  }
}

template <class Visit>
void for_each_storage(std::span<const c10::IValue> values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isList()) {
      for_each_storage(value.toListRef(), visit);
    } else if (value.isTensor() && value.toTensor().defined() && value.toTensor().has_storage()) {
      visit(value.toTensor().storage());
    }
  }
}

}  // namespace

// LibTorch's callbacks are plain functions, and run on autograd's threads too.
struct StepTrace::Observer {
  static inline std::mutex mutex;
  static inline StepTrace* trace = nullptr;
  static inline std::atomic<bool> beside_a_gpu = false;
  // What an operation calls in turn is its own affair.
  static inline thread_local bool is_inside_a_call = false;

  static std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& call) {
    struct Outermost : at::ObserverContext {};
    if (is_inside_a_call || !call.operator_name()) return nullptr;
    is_inside_a_call = true;
    std::string text = std::string(call.name()) + '(';
    for (const c10::IValue& input : call.inputs()) {
      if (text.back() != '(') text += ", ";
      describe(input, beside_a_gpu, text);
    }
    const std::scoped_lock lock(mutex);
    if (trace != nullptr) {
      trace->calls_.insert(text + ')');
      for_each_storage(call.inputs(), [](const c10::Storage& storage) {
        const c10::StorageImpl* address = storage.unsafeGetStorageImpl();
        if (!trace->made_.contains(address)) trace->read_.insert(address);
      });
    }
    return std::make_unique<Outermost>();
  }

  static void after(const at::RecordFunction& call, at::ObserverContext* outermost) {
    if (outermost == nullptr) return;
    is_inside_a_call = false;
    const std::scoped_lock lock(mutex);
    if (trace == nullptr) return;
    for_each_storage(call.outputs(), [](const c10::Storage& storage) {
      const c10::StorageImpl* address = storage.unsafeGetStorageImpl();
      if (!trace->read_.contains(address))
        trace->made_.emplace(address, storage.getWeakStorageImpl());
    });
  }

  static void write_to(StepTrace* target) {
    const std::scoped_lock lock(mutex);
    trace = target;
  }
};

StepTrace StepTrace::of(c10::Device device, const std::function<void()>& step) {
  StepTrace trace;
  Observer::beside_a_gpu = !device.is_cpu();
  const at::CallbackHandle callback =
      at::addThreadLocalCallback(at::RecordFunctionCallback(Observer::before, Observer::after)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
  Observer::write_to(&trace);
  {
    const auto stop = c10::make_scope_exit([&] {
      Observer::write_to(nullptr);
      at::removeCallback(callback);
    });
    step();
  }
  return trace;
}

std::string StepTrace::difference_from(const StepTrace& earlier) const {
  std::vector<std::string> added;
  std::vector<std::string> dropped;
  std::ranges::set_difference(calls_, earlier.calls_, std::back_inserter(added));
  std::ranges::set_difference(earlier.calls_, calls_, std::back_inserter(dropped));
  if (!added.empty() || !dropped.empty()) {
    constexpr size_t kLongest = 200;
    const auto first_of = [](const std::vector<std::string>& calls) {
      return calls.empty() ? "nothing" : calls.front().substr(0, kLongest);
    };
    return "a step calls " + first_of(added) + " where an earlier one called " + first_of(dropped);
  }
  const auto was_made_earlier = [&](const auto* storage) {
    return earlier.made_.contains(storage);
  };
  return std::ranges::any_of(read_, was_made_earlier)
             ? "a step reads a tensor that an earlier one made; keep it in a buffer instead"
             : "";
}

}  // namespace dshost
