#include "csv.hpp"

#include <algorithm>
#include <dshost/sdk/csv.hpp>

#include "row.hpp"

namespace dshost::logger {
namespace {

// A new column means writing the whole file again. After this many times that waits until the
// history has grown by a quarter, or a new name in every row would soon take all of the run's time.
constexpr int kPromptRewrites = 32;

// Columns seldom appear later than this, so a long history is mostly parsed only once.
constexpr int kRowsToLookAhead = 20'000;

}  // namespace

void Csv::rewrite(const History& history) {
  ++rewrites_;
  history_length_at_rewrite_ = history.end().length;
  is_current_ = false;
  history.for_each_row([this, count = 0](std::string_view row) mutable {
    fill_cells(row);
    return ++count < kRowsToLookAhead;
  });
  replace_file(path_, [&](File& file) {
    while (!write_table(file, history)) file.cut_to(0);
    length_ = file.size();
  });
  is_current_ = true;
}

void Csv::follow(const History& history) {
  is_current_ = is_current_ && append_row(history.end().last_row);
  const bool is_due =
      rewrites_ < kPromptRewrites || history.end().length >= history_length_at_rewrite_ / 4 * 5;
  if (!is_current_ && is_due) rewrite(history);
}

// Names come in the same order in every row, so the search starts after the last one found.
size_t Csv::column_of(const std::string& name, size_t start) {
  for (size_t i = 0; i < columns_.size(); ++i) {
    const size_t column = (start + i) % columns_.size();
    if (columns_[column].name == name) return column;
  }
  columns_.push_back({name});
  return columns_.size() - 1;
}

// Puts each of the row's values in its column, which it adds if need be.
void Csv::fill_cells(std::string_view row) {
  for (Column& column : columns_) column.cell.clear();
  size_t next = 0;
  for_each_field(row, [&](const std::string& name, std::string_view number) {
    const size_t column = column_of(name, next);
    // An empty cell would confuse null with absent.
    columns_[column].cell = number.empty() ? "NaN" : number;
    next = column + 1;
  });
}

std::string Csv::header() const {
  std::string line;
  for (const Column& column : columns_) line.append(csv_cell(column.name)).push_back(',');
  line.pop_back();
  // Excel reads UTF-8 only after a byte-order mark, which some other readers trip over.
  const bool is_ascii = std::ranges::all_of(line, [](unsigned char c) { return c < 0x80; });
  return (is_ascii ? "" : "\xEF\xBB\xBF") + line + "\r\n";
}

std::string Csv::cells() const {
  std::string line;
  for (const Column& column : columns_) line.append(column.cell).push_back(',');
  line.pop_back();
  return line.append("\r\n");
}

// Returns false if the rows had columns that the header lacks. All of those are known by then.
bool Csv::write_table(File& file, const History& history) {
  const size_t width = columns_.size();
  file.append(header());
  history.for_each_row([&](std::string_view row) {
    fill_cells(row);
    if (columns_.size() == width) file.append(cells());
    return true;
  });
  return columns_.size() == width;
}

// Returns false if it takes a rewrite, as for a new column or after a spreadsheet has saved the
// file.
bool Csv::append_row(std::string_view row) {
  const size_t width = columns_.size();
  fill_cells(row);
  try {
    if (columns_.size() != width ||
        std::cmp_not_equal(std::filesystem::file_size(path_), length_)) {
      return false;
    }
    const std::string line = cells();
    File file(path_);
    file.append(line);
    file.close();
    length_ += std::ssize(line);
    return true;
  } catch (const std::system_error&) {
    return false;
  }
}

}  // namespace dshost::logger
