#include "host/status/history.hpp"

#include <charconv>
#include <cmath>
#include <dshost/sdk/utf8.hpp>
#include <ranges>
#include <set>

#include "host/base/text.hpp"

namespace dshost::host::status {
namespace {

constexpr int64_t kBlock = 1 << 16;
// A power cut can leave gigabytes of zeros without a line break.
constexpr size_t kLongestLine = 1 << 24;

// Up to this size every evaluation is read. Of a larger file, so many blocks and its end are.
constexpr int64_t kLargestWholeFile = int64_t{256} << 20;
constexpr int64_t kSampledBlocks = 1024;
constexpr int64_t kEnd = 1 << 20;
// Parsing is what takes the time, so only about this much of the training rows is parsed.
constexpr int64_t kTrainingBytes = 4 << 20;

// Equal for rows that have the same metrics, and far quicker than parsing them.
std::string names_in(std::string_view line) {
  std::string names;
  for (size_t open = line.find('"'); open != line.npos;) {
    const size_t close = line.find('"', open + 1);
    if (close == line.npos) break;
    names += line.substr(open, close - open);
    open = line.find('"', close + 1);
  }
  return names;
}

class Digester {
 public:
  explicit Digester(std::string curve_metric) : curve_metric_(std::move(curve_metric)) {}

  // Of the training rows it takes one in `stride`, and those with a value that is not finite.
  void take(LineReader lines, int64_t stride) {
    int64_t rows = 0;
    int64_t broken_rows = 0;
    while (const auto line = lines.next()) {
      const bool is_training = is_training_row(*line);
      if (is_training &&
          (line->find("null") != line->npos ? broken_rows++ : rows++) % stride != 0) {
        continue;
      }
      if (const auto row = parse_row(*line)) add(*row, is_training);
    }
  }

  Digest digest;

 private:
  void add(const Row& row, bool is_training) {
    for (const auto& [name, value] : row.metrics) {
      Digest::Metric& metric = digest.metrics[name];
      metric.latest = {row.step, value};
      if (name == curve_metric_) digest.curve.push_back(metric.latest);
      if (is_training || std::isnan(value)) continue;
      if (!metric.lowest || value < metric.lowest->value) metric.lowest = metric.latest;
      if (!metric.highest || value > metric.highest->value) metric.highest = metric.latest;
    }
  }

  std::string curve_metric_;
};

}  // namespace

Metrics metrics_in(const json& object) {
  Metrics metrics;
  if (!object.is_object()) return metrics;
  for (const auto& [name, value] : object.items()) {
    if (value.is_number()) metrics[name] = value;
    if (value.is_null()) metrics[name] = NAN;
  }
  return metrics;
}

std::optional<Row> parse_row(std::string_view line) {
  std::optional<json> object = parse_object(line);
  // Release 1.0.0 wrote names that are not UTF-8 as they were.
  if (!object) object = parse_object(valid_utf8(line));
  const auto step = object ? count_in(*object, "step") : std::nullopt;
  if (!step) return std::nullopt;
  Row row{*step, count_in(*object, "epoch").value_or(0), metrics_in(*object)};
  row.metrics.erase("step");
  row.metrics.erase("epoch");
  return row;
}

std::optional<int64_t> step_of(std::string_view line) {
  constexpr std::string_view kStart = R"({"step": )";
  if (!line.starts_with(kStart) || !line.ends_with('}')) return std::nullopt;
  int64_t step = -1;
  std::from_chars(line.data() + kStart.size(), line.data() + line.size(), step);
  return step >= 0 ? std::optional(step) : std::nullopt;
}

bool is_training_row(std::string_view line) {
  return line.find("\"train/") != line.npos || line.find("\"lr\"") != line.npos;
}

LineReader::LineReader(const InputFile& file, int64_t start, int64_t end)
    : file_(&file), end_(end), buffer_offset_(std::max<int64_t>(0, start - 1)) {
  if (start > 0) next();  // the rest of the line that began earlier
}

std::optional<std::string_view> LineReader::next() {
  for (size_t searched = used_; buffer_offset_ + static_cast<int64_t>(used_) < end_;) {
    if (const size_t end = buffer_.find('\n', searched); end != std::string::npos) {
      const size_t start = std::exchange(used_, end + 1);
      return std::string_view(buffer_).substr(start, end - start);
    }
    if (buffer_offset_ + std::ssize(buffer_) - kBlock > end_) break;  // a long line is given up
    if (buffer_.size() - used_ > kLongestLine) used_ = buffer_.size();
    buffer_.erase(0, used_);
    buffer_offset_ += static_cast<int64_t>(std::exchange(used_, 0));
    searched = buffer_.size();
    buffer_ += file_->read(buffer_offset_ + std::ssize(buffer_), kBlock);
    if (buffer_.size() == searched) break;
  }
  return std::nullopt;
}

std::optional<Row> read_latest(const InputFile& file) {
  std::optional<Row> latest;
  for (const int64_t length : {kBlock, kEnd}) {
    const std::string text = file.last_lines(length);
    const std::vector<std::string_view> lines = split_lines(text);
    std::set<std::string> kinds;
    for (const std::string_view line : std::views::reverse(lines)) {
      std::string kind = names_in(line);
      std::optional<Row> row = kinds.contains(kind) ? std::nullopt : parse_row(line);
      if (!row) continue;
      kinds.insert(std::move(kind));
      if (!latest) latest = {.step = row->step, .epoch = row->epoch};
      latest->metrics.merge(row->metrics);
    }
    if (latest) break;
  }
  return latest;
}

Digest digest_history(const InputFile& file, const std::string& curve_metric) {
  Digester digester(curve_metric);
  const int64_t body = std::max<int64_t>(0, file.size() - kEnd);
  digester.digest.is_sampled = file.size() > kLargestWholeFile;
  if (digester.digest.is_sampled) {
    for (int64_t block = 0; block < kSampledBlocks; ++block) {
      const int64_t start = body / kSampledBlocks * block;
      digester.take(LineReader(file, start, start + kBlock),
                    kSampledBlocks * kBlock / kTrainingBytes);
    }
  } else {
    digester.take(LineReader(file, 0, body), body / kTrainingBytes + 1);
  }
  digester.take(LineReader(file, body), 1);
  return std::move(digester.digest);
}

}  // namespace dshost::host::status
