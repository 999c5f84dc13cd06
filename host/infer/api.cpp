// The functions of dshost/infer.h. No exception crosses them.
#include <cstring>

#include "core/job/libtorch_errors.hpp"
#include "host/base/error.hpp"
#include "host/infer/predictor.hpp"

struct dsh_predictor : dshost::host::Predictor {
  using Predictor::Predictor;
};

namespace {

using dshost::CalledModel;
using dshost::UsageError;

thread_local std::string last_error;

int32_t fail(int32_t kind, std::string_view message) {
  last_error = dshost::without_backtrace(message);
  return kind;
}

template <class Body>
int32_t guard(const Body& body) noexcept {
  try {
    body();
    return 0;
  } catch (const UsageError& error) {
    return fail(DSH_ERROR_USAGE, error.what());
  } catch (const std::exception& error) {
    return fail(DSH_ERROR_FAILURE, error.what());
  }
}

void require(const void* pointer, const char* name) {
  if (pointer == nullptr) throw UsageError(std::string("the argument '") + name + "' is NULL");
}

template <class Run>
int32_t predict(dsh_predictor* predictor, const void* inputs, uint64_t count, dsh_outputs** outputs,
                const Run& run) {
  return guard([&] {
    require(static_cast<const void*>(outputs), "outputs");
    *outputs = nullptr;
    require(predictor, "predictor");
    if (count == 0) throw UsageError("there are no inputs; a batch needs at least one sample");
    require(inputs, "inputs");
    *outputs = run(*predictor->borrow()).release();
  });
}

}  // namespace

int32_t dshost_open(const char* folder, const char* const* settings, dsh_predictor** predictor) {
  return guard([&] {
    require(static_cast<const void*>(predictor), "predictor");
    *predictor = nullptr;
    require(folder, "folder");
    dshost::host::Names list;
    for (; settings != nullptr && *settings != nullptr; ++settings) list.emplace_back(*settings);
    *predictor = new dsh_predictor(folder, list);
  });
}

void dshost_close(dsh_predictor* predictor) { delete predictor; }

const char* dshost_describe(const dsh_predictor* predictor) {
  return predictor->description().c_str();
}

int32_t dshost_predict(dsh_predictor* predictor, const dsh_named_array* const* inputs,
                       uint64_t count, dsh_outputs** outputs) {
  return predict(predictor, static_cast<const void*>(inputs), count, outputs,
                 [&](CalledModel& model) { return model.run({inputs, count}); });
}

int32_t dshost_predict_raw(dsh_predictor* predictor, const char* const* inputs,
                           const uint64_t* lengths, uint64_t count, dsh_outputs** outputs) {
  const auto run = [&](CalledModel& model) {
    std::vector<uint64_t> sizes(count);
    for (uint64_t i = 0; i < count; ++i) {
      if (lengths == nullptr || lengths[i] > 0) require(inputs[i], "inputs[i]");
      sizes[i] = lengths != nullptr ? lengths[i] : std::strlen(inputs[i]);
    }
    return model.run({inputs, count}, sizes.data());
  };
  return predict(predictor, static_cast<const void*>(inputs), count, outputs, run);
}

const dsh_named_array* dshost_output_at(const dsh_outputs* outputs, uint64_t index) {
  return index < outputs->arrays.size() ? &outputs->arrays[index] : nullptr;
}

const dsh_named_array* dshost_output_named(const dsh_outputs* outputs, const char* name) {
  const auto found =
      std::ranges::find(outputs->arrays, std::string_view(name), &dsh_named_array::name);
  return found == outputs->arrays.end() ? nullptr : &*found;
}

void dshost_free_outputs(dsh_outputs* outputs) { delete outputs; }

const char* dshost_last_error() { return last_error.c_str(); }
