// Logging media, and receiving it. Needs no LibTorch, and takes its tensors if they are included.
//
//   const dshost::Media media(host);
//   media.image("val/inputs", step["x"]);
//   media.every_rank().histogram("activations", h);
#pragma once

#include <dshost/media.h>

#include <concepts>
#include <dshost/sdk/plugin.hpp>
#include <functional>
#include <numeric>
#include <ranges>
#include <string_view>
#include <utility>
#include <vector>

namespace dshost {

template <class Values>
concept MediaValues = std::ranges::contiguous_range<Values> &&
                      (std::same_as<std::ranges::range_value_t<Values>, float> ||
                       std::same_as<std::ranges::range_value_t<Values>, double> ||
                       std::same_as<std::ranges::range_value_t<Values>, uint8_t>);

// An argument of Media: a tensor, or a range of float, double or uint8_t with an optional shape.
class Array {
 public:
  // The handle is that of dshost::lend, which this header cannot name without LibTorch.
  template <class Tensor>
    requires requires(const Tensor& tensor) { tensor.unsafeGetTensorImpl(); }
  Array(const Tensor& tensor)
      : tensor_(reinterpret_cast<dsh_tensor*>(tensor.unsafeGetTensorImpl())) {}

  Array(dsh_tensor* tensor) : tensor_(tensor) {}

  template <MediaValues Values>
  Array(const Values& values) : Array(values, {std::ranges::ssize(values)}) {}

  template <MediaValues Values>
  Array(const Values& values, std::vector<int64_t> shape)
      : data_(std::ranges::data(values)), shape_(std::move(shape)) {
    using Value = std::ranges::range_value_t<Values>;
    if constexpr (std::same_as<Value, double>) type_ = DSH_ARRAY_F64;
    if constexpr (std::same_as<Value, uint8_t>) type_ = DSH_ARRAY_U8;
    if (std::reduce(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies()) !=
        std::ranges::ssize(values)) {
      throw std::invalid_argument("the shape of an array does not match its number of values");
    }
  }

  [[nodiscard]] dsh_array table() const {
    return {.size = DSH_ARRAY_SIZE,
            .tensor = tensor_,
            .type = type_,
            .data = data_,
            .dimensions = shape_.size(),
            .shape = shape_.data()};
  }

 private:
  dsh_tensor* tensor_ = nullptr;
  int32_t type_ = DSH_ARRAY_F32;
  const void* data_ = nullptr;
  std::vector<int64_t> shape_;
};

// Logs text, images, audio and histograms. dshost/media.h gives the limits on their sizes.
class Media {
 public:
  explicit Media(Host host, int32_t from = DSH_MEDIA_RANK_0)
      : host_(host), table_(&host.service<dsh_media>(DSH_MEDIA)), from_(from) {}

  // Returns a Media that keeps what each rank logs, and not only what rank 0 does.
  [[nodiscard]] Media every_rank() const { return Media(host_, DSH_MEDIA_EVERY_RANK); }

  // Whether any plugin receives this DSH_MEDIA_* kind. All ranks get the same answer.
  [[nodiscard]] bool wanted(int32_t kind) const { return table_->wanted(table_, kind) != 0; }

  void text(const std::string& name, std::string_view text) const {
    host_.check(table_->log_text(table_, from_, name.c_str(), text.data(), text.size()));
  }

  // [H, W], [C, H, W], or [N, C, H, W] for a grid, of bytes or of numbers from 0 to 1.
  void image(const std::string& name, const Array& pixels) const {
    const dsh_array array = pixels.table();
    host_.check(table_->log_image(table_, from_, name.c_str(), &array));
  }

  // [frames] or [channels, frames], of numbers from -1 to 1.
  void audio(const std::string& name, const Array& samples, int32_t sample_rate) const {
    const dsh_array array = samples.table();
    host_.check(table_->log_audio(table_, from_, name.c_str(), &array, sample_rate));
  }

  void histogram(const std::string& name, const Array& values) const {
    const dsh_array array = values.table();
    host_.check(table_->log_histogram(table_, from_, name.c_str(), &array));
  }

  // The value is kept as it is, without the averaging of `log_metric`.
  void scalar(const std::string& name, double value) const {
    host_.check(table_->log_scalar(table_, from_, name.c_str(), value));
  }

 private:
  Host host_;
  const dsh_media* table_;
  int32_t from_;
};

// The base of a callback that receives every rank's media, on rank 0.
class MediaSink : public Plugin {
 public:
  using Plugin::Plugin;

  // The DSH_MEDIA_BITs of the kinds to receive.
  [[nodiscard]] virtual uint64_t kinds() const { return DSH_MEDIA_ALL_KINDS; }
  // Items arrive encoded, and all that were logged before a checkpoint arrive before its SAVE.
  virtual void receive(const dsh_media_item& item) = 0;

  const void* find_interface(std::string_view id) override {
    static constexpr dsh_media_sink kTable{
        .size = DSH_MEDIA_SINK_SIZE,
        .kinds = [](void* self) { return as<MediaSink>(self).kinds(); },
        .receive = forward<&MediaSink::receive_item>};
    return id == DSH_MEDIA_SINK ? &kTable : Plugin::find_interface(id);
  }

 private:
  void receive_item(const dsh_media_item* item) { receive(*item); }
};

// "NAME/rank-N" for an item of DSH_MEDIA_EVERY_RANK, else its name.
inline std::string name_with_rank(const dsh_media_item& item) {
  if (item.from == DSH_MEDIA_RANK_0) return item.name;
  return std::string(item.name) + "/rank-" + std::to_string(item.rank);
}

}  // namespace dshost
