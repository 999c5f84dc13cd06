#include <csv.h>

#include <cctype>
#include <memory>
#include <optional>

#include "host/config/readers.hpp"

namespace dshost::host {
namespace {

constexpr std::string_view kSeparators = ",;\t";

using Lines = std::vector<std::string_view>;

struct Row {
  size_t line = 0;
  Names cells;

  std::string cell(size_t column) const { return column < cells.size() ? cells[column] : ""; }
  // Without the empty cells at its end.
  size_t width() const {
    size_t count = cells.size();
    while (count > 0 && cells[count - 1].empty()) --count;
    return count;
  }
};

struct Columns {
  size_t key = 0;
  size_t value = 1;
  size_t count = 2;
};

// A spreadsheet quotes a comment that holds a separator.
bool is_comment(std::string_view line) { return line.starts_with('#') || line.starts_with("\"#"); }

// No key holds a separator, so the first one decides. That holds for Excel's `sep=;` too.
char separator_of(const Lines& lines) {
  for (const std::string_view line : lines) {
    const size_t first = line.find_first_of(kSeparators, line.find_first_not_of(" \t"));
    if (!is_comment(line) && first != std::string::npos) return line[first];
  }
  return kSeparators.front();
}

// Those that hold anything. libcsv is fed a line at a time, to know where each begins.
std::vector<Row> split_rows(const Lines& lines, char separator, LayerBuilder& builder) {
  csv_parser parser{};
  csv_init(&parser, CSV_STRICT | CSV_REPALL_NL);
  const std::unique_ptr<csv_parser, decltype(&csv_free)> owner(&parser, csv_free);
  csv_set_delim(&parser, separator);
  // A tab that separates is not also padding.
  if (separator == '\t') csv_set_space_func(&parser, [](unsigned char c) { return int{c == ' '}; });

  struct Progress {
    Row row;
    bool is_open = false;
  } progress;
  const auto add_cell = [](void* text, size_t size, void* state) noexcept {
    static_cast<Progress*>(state)->row.cells.emplace_back(
        size == 0 ? "" : static_cast<const char*>(text), size);
  };
  const auto end_row = [](int /*last*/, void* state) noexcept {
    static_cast<Progress*>(state)->is_open = false;
  };

  std::vector<Row> rows;
  for (size_t index = 0; index < lines.size(); ++index) {
    if (!progress.is_open) {
      if (is_comment(lines[index]) || (index == 0 && lines[index].starts_with("sep="))) continue;
      progress = {.row = {.line = index + 1}, .is_open = true};
      builder.move_to(index + 1);
    }
    const std::string line = std::string(lines[index]) + '\n';
    if (csv_parse(&parser, line.data(), line.size(), add_cell, end_row, &progress) != line.size()) {
      builder.fail("a quote is out of place; put the whole cell in quotes, and double any within");
    }
    if (!progress.is_open && progress.row.width() > 0) rows.push_back(progress.row);
  }
  if (progress.is_open) builder.fail("a quote is never closed");
  return rows;
}

std::optional<Columns> as_header(const Row& row) {
  const auto column_of = [&](const Names& titles) -> size_t {
    const auto is_title = [&](const std::string& cell) { return contains(titles, lower(cell)); };
    return std::ranges::find_if(row.cells, is_title) - row.cells.begin();
  };
  const Columns columns{.key = column_of({"key", "name", "setting", "option", "parameter", "param",
                                          "hyperparameter", "hparam"}),
                        .value = column_of({"value"}),
                        .count = row.width()};
  return std::max(columns.key, columns.value) < columns.count ? std::optional(columns)
                                                              : std::nullopt;
}

// 0,5 and 1,000 fall into two cells, of which the second could pass for a note.
bool is_split_number(const std::string& left, const std::string& right) {
  const auto is_numeral = [](const std::string& text, const char* characters) {
    return !text.empty() && text.find_first_not_of(characters) == std::string::npos;
  };
  return is_numeral(left, "+-0123456789") && is_numeral(right, "+-.eE0123456789") &&
         std::isdigit(static_cast<unsigned char>(right.front())) != 0;
}

void read_row(const Row& row, const Columns& columns, char separator, LayerBuilder& builder) {
  const std::string value = row.cell(columns.value);
  builder.move_to(row.line);
  builder.row_key(row.cell(columns.key));
  if (row.cells.size() <= columns.value) {
    builder.refuse_key("has no value; each row is a key, " + quote({&separator, 1}) +
                       " and a value");
  }
  if (separator == ',' && is_split_number(value, row.cell(columns.value + 1))) {
    builder.refuse_key(
        "seems to have a comma in its number; write a decimal point and no "
        "separators, as in 0.5 or 1000");
  }
  if (row.width() > columns.count) {
    builder.refuse_key(
        "has more than one value; write one setting a row, with quotes around a "
        "value that holds " +
        quote({&separator, 1}));
  }
  if (builder.wants_list() && value.starts_with('[')) {
    read_yaml(value, builder, row.line);  // Python's spelling of a list
  } else if (value.empty()) {
    builder.value("", Form::kNull);
  } else {
    builder.value(value, separator == ';' ? Form::kSemicolonCell : Form::kCell);
  }
}

}  // namespace

void read_csv(std::string_view text, LayerBuilder& builder) {
  const Lines lines = split_lines(text);
  const char separator = separator_of(lines);
  std::vector<Row> rows = split_rows(lines, separator, builder);

  Columns columns;
  const auto header =
      std::ranges::find_if(rows, [](const Row& row) { return as_header(row).has_value(); });
  if (header != rows.end()) {
    builder.move_to(rows.front().line);
    // It may be a title, but also a setting that would be lost.
    if (header != rows.begin()) {
      builder.fail("this row stands above the header on line " + std::to_string(header->line) +
                   "; remove it, or begin it with #");
    }
    const auto is_value = [](const std::string& cell) { return lower(cell) == "value"; };
    if (std::ranges::count_if(header->cells, is_value) > 1) {
      builder.fail("several columns are named 'value'; keep one, and rename the others");
    }
    columns = *as_header(*header);
    rows.erase(header);
  }
  if (rows.empty()) builder.fail("the table holds no settings");

  builder.open_section();
  for (const Row& row : rows) read_row(row, columns, separator, builder);
  builder.close_section();
}

}  // namespace dshost::host
