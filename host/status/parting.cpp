#include "host/status/parting.hpp"

#include <cmath>

#include "host/base/text.hpp"

namespace dshost::host::status {
namespace {

std::string without_timings(std::string_view line) {
  constexpr std::string_view kTiming = R"(, "time/)";
  std::string text(line);
  for (size_t at = text.find(kTiming); at != text.npos; at = text.find(kTiming, at)) {
    text.erase(at, text.find_first_of(",}", at + 1) - at);
  }
  return text;
}

// Goes through a history one step at a time.
class Steps {
 public:
  explicit Steps(const InputFile& file) : reader_(file) {
    read_ahead();
    advance();
  }

  void advance() {
    if (std::ranges::any_of(lines, is_training_row)) averaged_since = step;
    lines.clear();
    step = next_step_;
    while (step && next_step_ == step) {
      lines.push_back(std::move(next_line_));
      read_ahead();
    }
  }

  [[nodiscard]] Metrics metrics() const {
    Metrics all;
    for (const std::string& line : lines) {
      if (std::optional<Row> row = parse_row(line)) all.merge(row->metrics);
    }
    return all;
  }

  std::optional<int64_t> step;  // nothing at the end
  Names lines;
  // A training row holds the means since the training row before it.
  std::optional<int64_t> averaged_since;

 private:
  void read_ahead() {
    next_step_.reset();
    while (!next_step_) {
      const auto line = reader_.next();
      if (!line) return;
      next_step_ = step_of(*line);
      next_line_ = without_timings(*line);
    }
  }

  LineReader reader_;
  std::optional<int64_t> next_step_;
  std::string next_line_;
};

// Returns whether there was anything to compare.
bool compare(const Steps& first, const Steps& second, Parting& parting) {
  if (first.lines == second.lines) return true;
  const Metrics others = second.metrics();
  bool has_compared = false;
  for (const auto& [name, value] : first.metrics()) {
    const auto other = others.find(name);
    if (other == others.end()) continue;
    if (name.starts_with("train/") && first.averaged_since != second.averaged_since) continue;
    has_compared = true;
    if (value == other->second || (std::isnan(value) && std::isnan(other->second))) continue;
    parting.values[name] = {value, other->second};
  }
  return has_compared;
}

}  // namespace

Parting find_parting(const InputFile& first, const InputFile& second) {
  Parting parting;
  Steps a(first);
  Steps b(second);
  while (a.step && b.step) {
    if (a.step != b.step) {
      (a.step < b.step ? a : b).advance();
      continue;
    }
    const bool has_compared = compare(a, b, parting);
    if (!parting.values.empty()) {
      parting.step = a.step;
      break;
    }
    if (has_compared) parting.last_equal_step = a.step;
    a.advance();
    b.advance();
  }
  return parting;
}

}  // namespace dshost::host::status
