#include "events.hpp"

#include <algorithm>
#include <cmath>
#include <dshost/sdk/utf8.hpp>
#include <nlohmann/json.hpp>
#include <protozero/pbf_builder.hpp>
#include <protozero/pbf_message.hpp>

namespace dshost::tensorboard {
namespace {

using nlohmann::json;
using protozero::pbf_builder;
using Field = protozero::pbf_tag_type;

// The field numbers of TensorBoard's .proto files.
enum class Event : Field { kWallTime = 1, kStep, kFileVersion, kSummary = 5, kSessionLog = 7 };
enum class SessionLog : Field { kStatus = 1 };
enum class Summary : Field { kValue = 1 };
enum class Value : Field {
  kTag = 1,
  kScalar,
  kImage = 4,
  kHistogram,
  kAudio,
  kTensor = 8,
  kMetadata
};
enum class Image : Field { kHeight = 1, kWidth, kChannels, kEncoded };
enum class Histogram : Field { kMin = 1, kMax, kCount, kSum, kSumOfSquares, kLimits, kCounts };
enum class Audio : Field { kSampleRate = 1, kChannels, kFrames, kEncoded, kContentType };
enum class Tensor : Field { kType = 1, kStrings = 8 };
enum class Metadata : Field { kPluginData = 1 };
enum class PluginData : Field { kName = 1, kContent };
enum class Hparams : Field { kSessionStart = 3, kSessionEnd };
enum class SessionStart : Field { kHparams = 1, kTime = 5 };
enum class SessionEnd : Field { kStatus = 1, kTime };
enum class MapEntry : Field { kKey = 1, kValue };
enum class AnyValue : Field { kNumber = 2, kString, kBool };

constexpr int32_t kStatusStart = 1;
constexpr int32_t kStatusSuccess = 1;
constexpr int32_t kStatusFailure = 2;
constexpr int32_t kTypeString = 7;

template <class Fill>
std::string event_at(Moment moment, const Fill& fill) {
  std::string bytes;
  pbf_builder<Event> event(bytes);
  event.add_double(Event::kWallTime, moment.time);
  event.add_int64(Event::kStep, moment.step);
  fill(event);
  return bytes;
}

template <class Fill>
std::string value_event(Moment moment, const std::string& tag, const Fill& fill) {
  return event_at(moment, [&](pbf_builder<Event>& event) {
    pbf_builder<Summary> summary(event, Event::kSummary);
    pbf_builder<Value> value(summary, Summary::kValue);
    value.add_string(Value::kTag, tag);
    fill(value);
  });
}

void add_plugin_data(pbf_builder<Value>& value, const char* plugin, const std::string& content) {
  pbf_builder<Metadata> metadata(value, Value::kMetadata);
  pbf_builder<PluginData> data(metadata, Metadata::kPluginData);
  data.add_string(PluginData::kName, plugin);
  data.add_bytes(PluginData::kContent, content);
}

// TensorBoard renders Markdown, so text goes between fences that nothing in it can close.
std::string fenced(std::string_view text) {
  size_t longest = 2;
  size_t run = 0;
  for (const char c : text) {
    // The renderer drops these three characters, which joins the backticks on both sides.
    if (c == '\0' || c == '\x02' || c == '\x03') continue;
    run = c == '`' ? run + 1 : 0;
    longest = std::max(longest, run);
  }
  const std::string fence(longest + 1, '`');
  return (fence + '\n').append(text) + '\n' + fence;
}

void add_text(pbf_builder<Value>& value, const dsh_media_item& item) {
  add_plugin_data(value, "text", "");
  pbf_builder<Tensor> tensor(value, Value::kTensor);
  tensor.add_enum(Tensor::kType, kTypeString);
  tensor.add_bytes(Tensor::kStrings, fenced({item.data, item.length}));
}

void add_image(pbf_builder<Value>& value, const dsh_media_item& item) {
  pbf_builder<Image> image(value, Value::kImage);
  image.add_int32(Image::kHeight, item.height);
  image.add_int32(Image::kWidth, item.width);
  image.add_int32(Image::kChannels, item.channels);
  image.add_bytes(Image::kEncoded, item.data, item.length);
}

void add_audio(pbf_builder<Value>& value, const dsh_media_item& item) {
  pbf_builder<Audio> audio(value, Value::kAudio);
  audio.add_float(Audio::kSampleRate, static_cast<float>(item.sample_rate));
  audio.add_int64(Audio::kChannels, item.channels);
  audio.add_int64(Audio::kFrames, item.frames);
  audio.add_bytes(Audio::kEncoded, item.data, item.length);
  audio.add_string(Audio::kContentType, item.content_type);
}

void add_histogram(pbf_builder<Value>& value, const dsh_histogram& buckets) {
  pbf_builder<Histogram> histogram(value, Value::kHistogram);
  histogram.add_double(Histogram::kCount, static_cast<double>(buckets.count));
  if (buckets.bucket_count == 0) return;
  const double* last_edge = buckets.edges + buckets.bucket_count;
  histogram.add_double(Histogram::kMin, buckets.edges[0]);
  histogram.add_double(Histogram::kMax, *last_edge);
  histogram.add_double(Histogram::kSum, buckets.sum);
  histogram.add_double(Histogram::kSumOfSquares, buckets.sum_of_squares);
  histogram.add_packed_double(Histogram::kLimits, buckets.edges + 1, last_edge + 1);
  const std::vector<double> counts(buckets.counts, buckets.counts + buckets.bucket_count);
  histogram.add_packed_double(Histogram::kCounts, counts.begin(), counts.end());
}

void add_setting(pbf_builder<SessionStart>& start, const std::string& name, const json& setting) {
  constexpr double kLargestExactInteger = 0x1p53;
  pbf_builder<MapEntry> entry(start, SessionStart::kHparams);
  entry.add_string(MapEntry::kKey, name);
  pbf_builder<AnyValue> value(entry, MapEntry::kValue);
  if (setting.is_boolean()) {
    value.add_bool(AnyValue::kBool, setting.get<bool>());
  } else if (setting.is_number_float() ||
             (setting.is_number() && std::abs(setting.get<double>()) < kLargestExactInteger)) {
    value.add_double(AnyValue::kNumber, setting.get<double>());
  } else {
    // A list, such as the plugins, reads better as words than as JSON.
    std::string words;
    for (const json& part : setting) {
      words.append(words.empty() ? "" : " ")
          .append(part.is_string() ? part.get<std::string>() : part.dump());
    }
    value.add_string(AnyValue::kString, words);
  }
}

template <class Fill>
std::string session_event(Moment moment, const char* tag, const Fill& fill) {
  std::string content;
  pbf_builder<Hparams> hparams(content);
  fill(hparams);
  return value_event(
      moment, tag, [&](pbf_builder<Value>& value) { add_plugin_data(value, "hparams", content); });
}

}  // namespace

std::string version_event(double time) {
  return event_at({time, 0}, [](pbf_builder<Event>& event) {
    event.add_string(Event::kFileVersion, "brain.Event:2");
  });
}

std::string restart_event(Moment moment) {
  return event_at(moment, [](pbf_builder<Event>& event) {
    pbf_builder<SessionLog>(event, Event::kSessionLog).add_enum(SessionLog::kStatus, kStatusStart);
  });
}

std::string scalars_event(Moment moment,
                          const std::vector<std::pair<std::string, double>>& values) {
  return event_at(moment, [&](pbf_builder<Event>& event) {
    pbf_builder<Summary> summary(event, Event::kSummary);
    for (const auto& [tag, number] : values) {
      pbf_builder<Value> value(summary, Summary::kValue);
      // One string that is not UTF-8 would make Python refuse the whole event.
      value.add_string(Value::kTag, valid_utf8(tag));
      value.add_float(Value::kScalar, static_cast<float>(number));
    }
  });
}

std::string media_event(const std::string& tag, const dsh_media_item& item) {
  return value_event({item.time, item.step}, tag, [&](pbf_builder<Value>& value) {
    switch (item.kind) {
      case DSH_MEDIA_TEXT:
        return add_text(value, item);
      case DSH_MEDIA_IMAGE:
        return add_image(value, item);
      case DSH_MEDIA_AUDIO:
        return add_audio(value, item);
      case DSH_MEDIA_HISTOGRAM:
        return add_histogram(value, *item.histogram);
      default:
        return value.add_float(Value::kScalar, static_cast<float>(item.value));
    }
  });
}

// No Experiment message goes with it. TensorBoard would take the columns of all runs from the first
// that it found; without one, it takes every run's settings and scalars.
std::string hparams_event(double time, const json& settings) {
  return session_event({time, 0}, "_hparams_/session_start_info", [&](pbf_builder<Hparams>& data) {
    pbf_builder<SessionStart> start(data, Hparams::kSessionStart);
    for (const auto& [name, setting] : settings.items()) {
      if (!setting.is_null()) add_setting(start, name, setting);
    }
    start.add_double(SessionStart::kTime, time);
  });
}

std::string outcome_event(Moment moment, bool succeeded) {
  return session_event(moment, "_hparams_/session_end_info", [&](pbf_builder<Hparams>& data) {
    pbf_builder<SessionEnd> end(data, Hparams::kSessionEnd);
    end.add_enum(SessionEnd::kStatus, succeeded ? kStatusSuccess : kStatusFailure);
    end.add_double(SessionEnd::kTime, moment.time);
  });
}

int64_t step_of_event(std::string_view event) {
  protozero::pbf_message<Event> message(event.data(), event.size());
  return message.next(Event::kStep, protozero::pbf_wire_type::varint) ? message.get_int64() : 0;
}

}  // namespace dshost::tensorboard
