// What a rank measured, and the forms in which it is written out.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace dshost::profile {

// The kinds of DSH_EVENT_SPAN, then the time that none of them covers.
inline constexpr std::array<std::string_view, 8> kPhases{
    "data", "forward", "backward", "wait", "update", "validation", "checkpoint", "other"};
inline constexpr size_t kOther = kPhases.size() - 1;

struct Totals {
  std::array<double, kPhases.size()> seconds{};
  double peak_bytes = 0;
};

struct Span {
  size_t phase;
  int64_t step;
  int64_t start_ns;
  int64_t end_ns;
};

struct Trace {
  std::vector<Span> spans;
  int64_t dropped = 0;  // in the window, but past the cap
};

std::vector<std::string> table(const std::vector<Totals>& ranks, int64_t steps);

void write_totals(const std::filesystem::path& path, int32_t rank, const Totals& totals,
                  int64_t steps);

// In Chrome's Trace Event Format, with the rank as the process id.
void write_trace(const std::filesystem::path& path, int32_t rank, const Trace& trace);

}  // namespace dshost::profile
