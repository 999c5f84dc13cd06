#include "report.hpp"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <numeric>
#include <sstream>
#include <system_error>

namespace dshost::profile {
namespace {

using Json = nlohmann::ordered_json;

double sum(const Totals& totals) {
  return std::accumulate(totals.seconds.begin(), totals.seconds.end(), 0.0);
}

double microseconds(int64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1e3; }

void finish(std::ofstream& file, const std::filesystem::path& path) {
  file.close();
  if (!file)
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
}

// One phase's seconds on each rank, against the mean time of a whole run.
std::string table_row(std::string_view name, const std::vector<double>& seconds, double whole,
                      int64_t steps) {
  const double mean =
      std::reduce(seconds.begin(), seconds.end()) / static_cast<double>(seconds.size());
  std::ostringstream row;
  row << std::fixed << std::left << std::setw(10) << name << std::right << std::setprecision(3)
      << std::setw(11) << mean << std::setprecision(1) << std::setw(7) << 100 * mean / whole << '%';
  if (steps > 0) {
    row << std::setprecision(3) << std::setw(11) << 1e3 * mean / static_cast<double>(steps);
  }
  if (seconds.size() > 1) {
    const auto most = std::ranges::max_element(seconds);
    row << std::setprecision(3) << std::setw(11) << *most << " (rank " << most - seconds.begin()
        << ')';
  }
  return row.str();
}

}  // namespace

std::vector<std::string> table(const std::vector<Totals>& ranks, int64_t steps) {
  std::vector<double> wholes(ranks.size());
  std::ranges::transform(ranks, wholes.begin(), sum);
  const double whole =
      std::reduce(wholes.begin(), wholes.end()) / static_cast<double>(ranks.size());

  std::vector<std::string> lines{"phase         seconds   share"};
  if (steps > 0) lines[0] += "    ms/step";
  if (ranks.size() > 1) lines[0] += "       most";
  for (size_t phase = 0; phase < kPhases.size(); ++phase) {
    std::vector<double> seconds(ranks.size());
    std::ranges::transform(ranks, seconds.begin(),
                           [&](const Totals& rank) { return rank.seconds[phase]; });
    lines.push_back(table_row(kPhases[phase], seconds, whole, steps));
  }
  lines.push_back(table_row("total", wholes, whole, steps));

  const auto largest = std::ranges::max_element(ranks, {}, &Totals::peak_bytes);
  const auto mebibytes = static_cast<int64_t>(largest->peak_bytes) >> 20;
  lines.push_back("peak resident memory: " + std::to_string(mebibytes) + " MiB");
  if (ranks.size() > 1) lines.back() += " (rank " + std::to_string(largest - ranks.begin()) + ')';
  return lines;
}

void write_totals(const std::filesystem::path& path, int32_t rank, const Totals& totals,
                  int64_t steps) {
  Json seconds;
  for (size_t phase = 0; phase < kPhases.size(); ++phase) {
    seconds[kPhases[phase]] = totals.seconds[phase];
  }
  const Json report{{"rank", rank},
                    {"steps", steps},
                    {"total_seconds", sum(totals)},
                    {"seconds", seconds},
                    {"peak_resident_bytes", static_cast<int64_t>(totals.peak_bytes)}};
  std::ofstream file(path);
  file << report.dump(2) << '\n';
  finish(file, path);
}

void write_trace(const std::filesystem::path& path, int32_t rank, const Trace& trace) {
  std::ofstream file(path);
  // Event by event: a whole trace as one JSON value would take many times the memory.
  file << R"({"traceEvents":[)"
       << Json{{"name", "process_name"},
               {"ph", "M"},
               {"pid", rank},
               {"tid", rank},
               {"args", {{"name", "rank " + std::to_string(rank)}}}};
  for (const Span& span : trace.spans) {
    file << ",\n"
         << Json{{"name", kPhases[span.phase]},
                 {"ph", "X"},
                 {"pid", rank},
                 {"tid", rank},
                 {"ts", microseconds(span.start_ns)},
                 {"dur", microseconds(span.end_ns - span.start_ns)},
                 {"args", {{"step", span.step}}}};
  }
  file << R"(],"otherData":)" << Json{{"dropped_events", trace.dropped}} << "}\n";
  finish(file, path);
}

}  // namespace dshost::profile
