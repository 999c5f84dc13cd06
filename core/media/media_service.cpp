#include "core/media/media_service.hpp"

#include <array>
#include <dshost/sdk/tensor.hpp>
#include <dshost/sdk/utf8.hpp>

#include "core/media/encode.hpp"

namespace dshost {
namespace {

constexpr size_t kLongestName = 1024;
constexpr uint64_t kLongestText = uint64_t{16} << 20;

// A plugin's array. A tensor stays where it is until its values are needed.
class Input {
 public:
  explicit Input(const dsh_array* array) {
    if (array == nullptr) throw std::invalid_argument("it is NULL");
    if (array->tensor != nullptr) {
      describe_tensor(borrow(array->tensor));
      return;
    }
    if (array->type < DSH_ARRAY_F32 || array->type > DSH_ARRAY_U8) {
      throw std::invalid_argument("its type is none of DSH_ARRAY_*");
    }
    if (array->dimensions > 0 && array->shape == nullptr) {
      throw std::invalid_argument("its shape is NULL");
    }
    array_ = {array->type, array->data, {array->shape, array->shape + array->dimensions}};
    if (array_.elements() > 0 && array->data == nullptr) {
      throw std::invalid_argument("it has neither a tensor nor data");
    }
  }

  // Whole numbers could be meant on any scale.
  [[nodiscard]] const media::Array& on_known_scale(const char* fix) const {
    if (tensor_.defined() && array_.type != DSH_ARRAY_U8 &&
        c10::isIntegralType(tensor_.scalar_type(), /*includeBool=*/false)) {
      throw std::invalid_argument(
          c10::str("its type is ", tensor_.scalar_type(), "; convert it to ", fix));
    }
    return array_;
  }

  const media::Array& read() {
    if (!tensor_.defined()) return array_;
    const at::ScalarType type = std::array{at::kFloat, at::kDouble, at::kByte}.at(array_.type);
    tensor_ = tensor_.detach().to_dense().to(at::kCPU, type).resolve_neg().contiguous();
    array_.data = tensor_.const_data_ptr();
    return array_;
  }

 private:
  void describe_tensor(at::Tensor tensor) {
    if (!tensor.defined()) throw std::invalid_argument("it is an undefined tensor");
    if (tensor.is_complex()) throw std::invalid_argument("it is complex; log its abs() or real()");
    const at::ScalarType type = tensor.scalar_type();
    if (type == at::kByte) array_.type = DSH_ARRAY_U8;
    if (type == at::kDouble || type == at::kLong || type == at::kInt) array_.type = DSH_ARRAY_F64;
    array_.shape = tensor.sizes().vec();
    tensor_ = std::move(tensor);
  }

  at::Tensor tensor_;
  media::Array array_;
};

}  // namespace

MediaService::MediaService(MediaRouter& router, Host host, Services& services)
    : router_(&router),
      table_(
          *this, host,
          {.size = DSH_MEDIA_SIZE,
           .wanted = [](const dsh_media* table,
                        int32_t kind) { return Table::owner(table).router_->wanted(kind) ? 1 : 0; },
           .log_text = Table::serve<&MediaService::log_text>,
           .log_image = Table::serve<&MediaService::log_image>,
           .log_audio = Table::serve<&MediaService::log_audio>,
           .log_histogram = Table::serve<&MediaService::log_histogram>,
           .log_scalar = Table::serve<&MediaService::log_scalar>}) {
  table_.offer(services, DSH_MEDIA);
}

void MediaService::log(int32_t kind, int32_t from, const char* name,
                       const std::function<void()>& check,
                       const std::function<media::Item()>& encode) {
  const std::string_view given = name != nullptr ? name : "";
  const char* noun = std::array{"text", "image", "audio", "histogram", "scalar"}.at(kind);
  if (given.empty() || given.size() > kLongestName) {
    throw std::invalid_argument(c10::str("cannot log the ", noun, ": its name has ", given.size(),
                                         " bytes, but must have from 1 to ", kLongestName));
  }
  try {
    if (from != DSH_MEDIA_RANK_0 && from != DSH_MEDIA_EVERY_RANK) {
      throw std::invalid_argument("`from` is neither DSH_MEDIA_RANK_0 nor DSH_MEDIA_EVERY_RANK");
    }
    if (check) check();
  } catch (const std::invalid_argument& fault) {
    throw std::invalid_argument(
        c10::str("cannot log the ", noun, " '", given, "': ", fault.what()));
  }
  if (!router_->admit(kind, from)) return;
  media::Item item = encode();
  item.name = valid_utf8(given);
  item.from = from;
  router_->send(std::move(item));
}

void MediaService::log_text(int32_t from, const char* name, const char* text, uint64_t length) {
  const auto check = [&] {
    if (text == nullptr && length > 0) throw std::invalid_argument("it is NULL");
    if (length > kLongestText) {
      throw std::invalid_argument(c10::str("it has ", length, " bytes, but the limit is 16 MiB"));
    }
  };
  log(DSH_MEDIA_TEXT, from, name, check, [&] {
    const std::string valid = valid_utf8({text, length});
    return media::Item{.kind = DSH_MEDIA_TEXT, .data = {valid.begin(), valid.end()}};
  });
}

void MediaService::log_image(int32_t from, const char* name, const dsh_array* pixels) {
  const auto check = [&] {
    media::check_image(Input(pixels).on_known_scale("uint8, or to real numbers from 0 to 1"));
  };
  log(DSH_MEDIA_IMAGE, from, name, check,
      [&] { return media::encode_image(Input(pixels).read()); });
}

void MediaService::log_audio(int32_t from, const char* name, const dsh_array* samples,
                             int32_t sample_rate) {
  const auto check = [&] {
    media::check_audio(Input(samples).on_known_scale("real numbers from -1 to 1"), sample_rate);
  };
  log(DSH_MEDIA_AUDIO, from, name, check,
      [&] { return media::encode_audio(Input(samples).read(), sample_rate); });
}

void MediaService::log_histogram(int32_t from, const char* name, const dsh_array* values) {
  const auto check = [&] { const Input valid(values); };
  log(DSH_MEDIA_HISTOGRAM, from, name, check,
      [&] { return media::encode_histogram(Input(values).read()); });
}

void MediaService::log_scalar(int32_t from, const char* name, double value) {
  log(DSH_MEDIA_SCALAR, from, name, nullptr,
      [&] { return media::Item{.kind = DSH_MEDIA_SCALAR, .value = value}; });
}

}  // namespace dshost
