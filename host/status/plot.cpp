#include "host/status/plot.hpp"

#include <array>
#include <cmath>
#include <cstdlib>
#include <dshost/sdk/utf8.hpp>

#include "host/status/display.hpp"

namespace dshost::host::status {
namespace {

// In characters, each of which has two columns of four dots.
constexpr int kWidth = 60;
constexpr int kHeight = 7;
constexpr int kColumns = 2 * kWidth;
constexpr int kRows = 4 * kHeight;
// A loss that falls by more than this factor would hide its later course on a linear scale.
constexpr double kLogRatio = 20;

bool is_utf8_locale() {
  for (const char* name : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return lower(value).find(".utf") != std::string::npos;
  }
  return false;
}

class Canvas {
 public:
  // `y` counts from the top.
  void draw_to(int x, int y) {
    const auto [from_x, from_y] = pen_.value_or(std::pair(x, y));
    const int length = std::max({std::abs(x - from_x), std::abs(y - from_y), 1});
    for (int i = 0; i <= length; ++i) {
      const double part = static_cast<double>(i) / length;
      set(from_x + std::lround((x - from_x) * part), from_y + std::lround((y - from_y) * part));
    }
    pen_ = {x, y};
  }

  void lift_pen() { pen_.reset(); }

  [[nodiscard]] std::string line(int row, bool unicode) const {
    constexpr uint32_t kBraille = 0x2800;
    std::string text;
    for (const unsigned dots : cells_.at(row)) {
      if (dots != 0 && unicode) {
        boost::locale::utf::utf_traits<char>::encode(kBraille + dots, std::back_inserter(text));
      } else {
        text += dots == 0 ? ' ' : '*';
      }
    }
    return text.erase(text.find_last_not_of(' ') + 1);
  }

 private:
  void set(int64_t x, int64_t y) {
    constexpr std::array kDots{0x01U, 0x08U, 0x02U, 0x10U, 0x04U, 0x20U, 0x40U, 0x80U};
    cells_.at(y / 4).at(x / 2) |= kDots.at(y % 4 * 2 + x % 2);
  }

  std::array<std::array<unsigned, kWidth>, kHeight> cells_{};
  std::optional<std::pair<int, int>> pen_;
};

struct Column {
  double mean = 0;
  int64_t count = 0;
  bool has_nan = false;
};

std::vector<Column> gather(const std::vector<Point>& points, int64_t first, int64_t last) {
  std::vector<Column> columns(kColumns);
  for (const Point& point : points) {
    const double place =
        static_cast<double>(point.step - first) / static_cast<double>(last - first);
    Column& column = columns.at(std::lround(place * (kColumns - 1)));
    if (std::isnan(point.value)) {
      column.has_nan = true;
    } else {
      const auto count = static_cast<double>(++column.count);
      column.mean += point.value / count - column.mean / count;
    }
  }
  return columns;
}

class Scale {
 public:
  explicit Scale(const std::vector<Column>& columns) {
    for (const Column& column : columns) {
      if (column.count == 0) continue;
      low = std::fmin(low, column.mean);
      high = std::fmax(high, column.mean);
    }
    is_logarithmic = low > 0 && high > low * kLogRatio;
  }

  [[nodiscard]] int row_of(double value) const {
    const double span = place(high) - place(low);
    const double depth = span > 0 ? (place(high) - place(value)) / span : 0.5;
    return static_cast<int>(std::lround(depth * (kRows - 1)));
  }

  double low = NAN;
  double high = NAN;
  bool is_logarithmic = false;

 private:
  // Halved, so that no difference overflows.
  [[nodiscard]] double place(double value) const {
    return is_logarithmic ? std::log(value) : value / 2;
  }
};

}  // namespace

std::string plot(const std::string& title, const std::vector<Point>& points) {
  if (points.empty()) return "";
  const auto [first, last] = std::ranges::minmax(points, {}, &Point::step);
  if (first.step == last.step) return "";
  const std::vector<Column> columns = gather(points, first.step, last.step);
  const Scale scale(columns);

  Canvas canvas;
  std::string axis(kWidth, '-');
  for (int x = 0; x < kColumns; ++x) {
    const Column& column = columns[x];
    if (column.count > 0) canvas.draw_to(x, scale.row_of(column.mean));
    if (column.has_nan) axis[x / 2] = 'x';
    if (column.has_nan && column.count == 0) canvas.lift_pen();
  }

  std::string text = printable(title) + (scale.is_logarithmic ? ", on a log scale" : "") +
                     (axis.find('x') != std::string::npos ? "; x marks NaN or infinity" : "") +
                     "\n";
  const size_t margin = 2 + std::max(number(scale.low).size(), number(scale.high).size());
  const auto labelled = [&](const std::string& label) {
    return std::string(margin - label.size(), ' ') + label;
  };
  const bool unicode = is_utf8_locale();
  for (int row = 0; row < kHeight; ++row) {
    const bool is_edge = row == 0 || row == kHeight - 1;
    text += labelled(is_edge ? number(row == 0 ? scale.high : scale.low) : "") + " |" +
            canvas.line(row, unicode) + "\n";
  }
  std::string steps = "step " + grouped(first.step);
  steps.resize(kWidth - grouped(last.step).size(), ' ');
  return text + labelled("") + " +" + axis + "\n" + labelled("") + "  " + steps +
         grouped(last.step) + "\n";
}

}  // namespace dshost::host::status
