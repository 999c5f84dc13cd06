// Calls a packed model from C++. It wraps dshost/infer.h, and needs no LibTorch to compile.
//
//   const dshost::Predictor model("packed");
//   const dshost::Prediction answer = model.predict({"a sentence", "another"});
//   for (const float score : answer.values<float>("scores")) ...
#pragma once

#include <dshost/infer.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <memory>
#include <numeric>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace dshost {

// The safetensors name of an element's type.
template <class T>
constexpr const char* dtype_of() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "no tensor has elements of this type");
  if (std::is_same_v<T, bool>) return "BOOL";
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? "F32" : "F64";
  if (sizeof(T) == 1) return std::is_signed_v<T> ? "I8" : "U8";
  if (sizeof(T) == 2) return std::is_signed_v<T> ? "I16" : "U16";
  if (sizeof(T) == 4) return std::is_signed_v<T> ? "I32" : "U32";
  return std::is_signed_v<T> ? "I64" : "U64";
}

// One tensor of a batch. It refers to the values, which must outlive the call.
class Input {
 public:
  // The first dimension of `shape` counts the samples.
  template <std::ranges::contiguous_range Values>
  Input(std::string name, const Values& values, std::vector<int64_t> shape)
      : name_(std::move(name)),
        dtype_(dtype_of<std::ranges::range_value_t<Values>>()),
        shape_(std::move(shape)),
        data_(std::ranges::data(values)) {
    if (std::reduce(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies()) !=
        std::ranges::ssize(values)) {
      throw std::invalid_argument("the input '" + name_ + "' has " +
                                  std::to_string(std::ranges::size(values)) +
                                  " values, which do not fill its shape");
    }
  }

  [[nodiscard]] dsh_named_array array() const {
    return {DSH_NAMED_ARRAY_SIZE, name_.c_str(), dtype_, shape_.size(), shape_.data(), data_};
  }

 private:
  std::string name_;
  const char* dtype_;
  std::vector<int64_t> shape_;
  const void* data_;
};

// What the model gave to `step.output`. The views that it returns live as long as it does.
class Prediction {
 public:
  explicit Prediction(dsh_outputs* outputs) : outputs_(outputs, dshost_free_outputs) {}

  // The outputs' names.
  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> found;
    while (const dsh_named_array* output = dshost_output_at(outputs_.get(), found.size())) {
      found.emplace_back(output->name);
    }
    return found;
  }

  // An output's dimensions. The first counts the samples.
  [[nodiscard]] std::span<const int64_t> shape(const std::string& name) const& {
    const dsh_named_array& output = find(name);
    return {output.shape, output.dimensions};
  }

  // All of an output's elements, in row-major order. T must be their type.
  template <class T>
  [[nodiscard]] std::span<const T> values(const std::string& name) const& {
    return elements<T>(name, dtype_of<T>());
  }

  // An output of texts, with one for each sample.
  [[nodiscard]] std::span<const char* const> texts(const std::string& name) const& {
    return elements<const char*>(name, "TEXT");
  }

  // A view of a temporary would dangle.
  void shape(const std::string&) const&& = delete;
  template <class T>
  void values(const std::string&) const&& = delete;
  void texts(const std::string&) const&& = delete;

 private:
  [[nodiscard]] const dsh_named_array& find(const std::string& name) const {
    if (const dsh_named_array* output = dshost_output_named(outputs_.get(), name.c_str()))
      return *output;
    std::string message = "the model has no output '" + name + "'; it has:";
    for (const std::string& other : names()) message += " " + other;
    throw std::out_of_range(message);
  }

  template <class T>
  std::span<const T> elements(const std::string& name, std::string_view dtype) const {
    const dsh_named_array& output = find(name);
    if (output.dtype != dtype) {
      throw std::invalid_argument("the output '" + name + "' has the type " + output.dtype +
                                  ", not " + std::string(dtype));
    }
    return {static_cast<const T*>(output.data),
            std::reduce(output.shape, output.shape + output.dimensions, size_t{1},
                        std::multiplies<size_t>())};
  }

  std::shared_ptr<dsh_outputs> outputs_;
};

// A packed model. Threads may share it, and so may its copies. Failures are std::runtime_error.
class Predictor {
 public:
  // `settings` are texts such as "threads=1", with the names of `dshost predict`'s options.
  explicit Predictor(const std::filesystem::path& folder,
                     const std::vector<std::string>& settings = {}) {
    std::vector<const char*> list;
    list.reserve(settings.size() + 1);
    for (const std::string& setting : settings) list.push_back(setting.c_str());
    list.push_back(nullptr);
    dsh_predictor* opened = nullptr;
    check(dshost_open(folder.c_str(), list.data(), &opened));
    predictor_.reset(opened, dshost_close);
  }

  // Runs the model on the tensors that its step reads.
  [[nodiscard]] Prediction predict_tensors(const std::vector<Input>& inputs) const {
    std::vector<dsh_named_array> arrays;
    std::vector<const dsh_named_array*> pointers;
    arrays.reserve(inputs.size());
    pointers.reserve(inputs.size());
    for (const Input& input : inputs) pointers.push_back(&arrays.emplace_back(input.array()));
    dsh_outputs* outputs = nullptr;
    check(dshost_predict(predictor_.get(), pointers.data(), pointers.size(), &outputs));
    return Prediction(outputs);
  }

  // Runs it on a raw input for each sample, such as a sentence or the bytes of a file.
  template <std::ranges::range Texts = std::initializer_list<std::string_view>>
  [[nodiscard]] Prediction predict(const Texts& inputs) const {
    std::vector<const char*> starts;
    std::vector<uint64_t> lengths;
    for (const std::string_view input : inputs) {
      starts.push_back(input.data());
      lengths.push_back(input.size());
    }
    dsh_outputs* outputs = nullptr;
    check(dshost_predict_raw(predictor_.get(), starts.data(), lengths.data(), starts.size(),
                             &outputs));
    return Prediction(outputs);
  }

  // The text of the folder's pack.json: the model's settings, metrics and origin.
  [[nodiscard]] std::string_view description() const { return dshost_describe(predictor_.get()); }

 private:
  static void check(int32_t status) {
    if (status != 0) throw std::runtime_error(dshost_last_error());
  }

  std::shared_ptr<dsh_predictor> predictor_;
};

}  // namespace dshost
