// Reads metrics.jsonl, which may be huge, damaged, or in the middle of being written.
#pragma once

#include <map>
#include <vector>

#include "host/status/input_file.hpp"

namespace dshost::host::status {

inline constexpr const char* kHistoryFile = "metrics.jsonl";

// A value that was not finite is NaN.
using Metrics = std::map<std::string, double>;
Metrics metrics_in(const json& object);

struct Row {
  int64_t step = 0;
  int64_t epoch = 0;
  Metrics metrics;
};
std::optional<Row> parse_row(std::string_view line);

// These two do not parse the line.
std::optional<int64_t> step_of(std::string_view line);
bool is_training_row(std::string_view line);

// The whole lines that begin between two offsets.
class LineReader {
 public:
  explicit LineReader(const InputFile& file, int64_t start = 0, int64_t end = INT64_MAX);

  // Without its line break, and valid until the next call.
  std::optional<std::string_view> next();

 private:
  const InputFile* file_;
  int64_t end_;
  int64_t buffer_offset_;
  std::string buffer_;
  size_t used_ = 0;
};

// The last row's step and epoch, with the latest value of each metric in the end of the file.
std::optional<Row> read_latest(const InputFile& file);

struct Point {
  int64_t step = 0;
  double value = 0;
};

struct Digest {
  struct Metric {
    Point latest;
    std::optional<Point> lowest;  // of the finite values in rows of evaluations
    std::optional<Point> highest;
  };

  std::map<std::string, Metric> metrics;
  std::vector<Point> curve;  // of one metric; thinned if the history is long
  bool is_sampled = false;   // the file was too large to read, so an extreme may have been missed
};

Digest digest_history(const InputFile& file, const std::string& curve_metric);

}  // namespace dshost::host::status
