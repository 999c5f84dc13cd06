#include "row.hpp"

#include <algorithm>
#include <charconv>
#include <clocale>
#include <cmath>
#include <dshost/sdk/utf8.hpp>
#include <nlohmann/json.hpp>
#include <span>

namespace dshost::logger {
namespace {

using Json = nlohmann::ordered_json;

// A whole number gets no ".0", up to the size at which numbers get an exponent.
Json number(double value) {
  const bool is_whole = std::abs(value) < 1e15 && value == std::trunc(value);
  const bool is_negative_zero = value == 0 && std::signbit(value);
  return is_whole && !is_negative_zero ? Json(static_cast<int64_t>(value)) : Json(value);
}

// The library puts a space after each colon only where it also breaks lines, so those are joined.
std::string line_of(const Json& row) {
  std::string line;
  for (const char c : row.dump(0, ' ', false, Json::error_handler_t::replace)) {
    if (c != '\n') {
      line += c;
    } else if (line.ends_with(',')) {
      line += ' ';
    }
  }
  return line + '\n';
}

Json describe(const dsh_histogram& histogram) {
  Json edges = Json::array();
  if (histogram.bucket_count > 0) {
    for (const double edge : std::span(histogram.edges, histogram.bucket_count + 1)) {
      edges.push_back(number(edge));
    }
  }
  return {{"kind", "histogram"},
          {"edges", edges},
          {"counts", Json::array_t(histogram.counts, histogram.counts + histogram.bucket_count)},
          {"non_finite", histogram.non_finite},
          {"sum", number(histogram.sum)},
          {"sum_of_squares", number(histogram.sum_of_squares)}};
}

Json describe(const dsh_media_item& item) {
  switch (item.kind) {
    case DSH_MEDIA_TEXT:
      return {{"kind", "text"}, {"text", std::string(item.data, item.length)}};
    case DSH_MEDIA_IMAGE:
      return {{"kind", "image"},
              {"file", item.file_name},
              {"width", item.width},
              {"height", item.height},
              {"channels", item.channels}};
    case DSH_MEDIA_AUDIO:
      return {{"kind", "audio"},
              {"file", item.file_name},
              {"sample_rate", item.sample_rate},
              {"frames", item.frames},
              {"channels", item.channels}};
    case DSH_MEDIA_HISTOGRAM:
      return describe(*item.histogram);
    default:
      return {{"kind", "scalar"}, {"value", number(item.value)}};
  }
}

// Passes on a row's numbers as the parser meets them, until `visit` returns false. A history may
// have millions of rows, and building an object of each would take several times as long.
template <class Visit>
class FieldReader final : public Json::json_sax_t {
 public:
  explicit FieldReader(Visit visit) : visit_(std::move(visit)) {}

  bool key(std::string& name) override {
    name_ = name;
    return true;
  }

  bool null() override { return visit_(name_, ""); }
  bool number_unsigned(uint64_t value) override { return visit_(name_, std::to_string(value)); }
  // The parser calls this only for a number with a minus sign.
  bool number_integer(int64_t value) override {
    return visit_(name_, value == 0 ? "-0" : std::to_string(value));
  }
  // The parser gives the text with the locale's decimal mark, which another plugin may have set.
  bool number_float(double /*value*/, const std::string& text) override {
    if (decimal_mark_ == '.') return visit_(name_, text);
    std::string plain = text;
    std::ranges::replace(plain, decimal_mark_, '.');
    return visit_(name_, plain);
  }

  bool start_object(size_t /*size*/) override { return name_.empty(); }
  bool end_object() override { return true; }

  // A row of metrics has none of these.
  bool boolean(bool /*value*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool start_array(size_t /*size*/) override { return false; }
  bool end_array() override { return false; }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    return false;
  }

 private:
  Visit visit_;
  std::string name_;
  char decimal_mark_ = *std::localeconv()->decimal_point;
};

// Returns whether it reached the end of the row.
template <class Visit>
bool read_fields(std::string_view row, Visit visit) {
  FieldReader<Visit> reader(std::move(visit));
  return Json::sax_parse(row, &reader);
}

}  // namespace

std::string format_row(const dsh_progress& progress, const dsh_event& metrics) {
  Json::object_t row;
  row.reserve(metrics.metric_count + 2);
  // Unlike operator[], this does not search the names so far, of which there may be thousands.
  row.emplace_back("step", progress.step);
  row.emplace_back("epoch", progress.epoch);
  for (uint64_t i = 0; i < metrics.metric_count; ++i) {
    const std::string name = metrics.metric_names[i];
    // A second "step" or "epoch" would hide the row's own from most parsers.
    const bool is_taken = name == "step" || name == "epoch";
    row.emplace_back(is_taken ? "logged/" + name : name, number(metrics.metric_values[i]));
  }
  return line_of(std::move(row));
}

std::string format_media_row(const dsh_media_item& item) {
  Json row{{"step", item.step},
           {"epoch", item.epoch},
           {"time", std::round(item.time * 1000) / 1000},
           {"name", item.name}};
  if (item.from == DSH_MEDIA_EVERY_RANK) row["rank"] = item.rank;
  row.update(describe(item));
  return line_of(row);
}

std::optional<int64_t> step_of_row(std::string_view line) {
  // A power cut can leave zeros in a file.
  if (!line.ends_with("}\n") || line.find('\0') != std::string_view::npos) return std::nullopt;
  int64_t step = -1;
  read_fields(line, [&](const std::string& name, std::string_view digits) {
    if (name == "step") std::from_chars(digits.data(), digits.data() + digits.size(), step);
    return false;  // the step comes first
  });
  return step >= 0 ? std::optional(step) : std::nullopt;
}

void for_each_field(std::string_view row, const VisitField& visit) {
  const auto visit_all = [&](const std::string& name, std::string_view text) {
    visit(name, text);
    return true;
  };
  // Release 1.0.0 wrote names that are not UTF-8 as they were.
  if (!read_fields(row, visit_all)) read_fields(valid_utf8(row), visit_all);
}

}  // namespace dshost::logger
