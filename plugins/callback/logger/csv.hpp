// metrics.csv. It is made from metrics.jsonl alone, so it needs no state in checkpoints and can
// always be made anew. Its methods throw std::system_error.
#pragma once

#include <utility>
#include <vector>

#include "history.hpp"

namespace dshost::logger {

class Csv {
 public:
  explicit Csv(std::filesystem::path path) : path_(std::move(path)) {}

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  // Whether the file holds every row.
  [[nodiscard]] bool is_current() const { return is_current_; }

  void rewrite(const History& history);
  // Call it after each row that the history gets.
  void follow(const History& history);

 private:
  struct Column {
    std::string name;
    std::string cell;  // of the row that is being written
  };

  size_t column_of(const std::string& name, size_t start);
  void fill_cells(std::string_view row);
  [[nodiscard]] std::string header() const;
  [[nodiscard]] std::string cells() const;
  bool write_table(File& file, const History& history);
  bool append_row(std::string_view row);

  std::filesystem::path path_;
  std::vector<Column> columns_{{"step"}, {"epoch"}};  // in the order in which they first appeared
  bool is_current_ = false;
  int64_t length_ = 0;  // of the file, while it is current
  int64_t rewrites_ = 0;
  int64_t history_length_at_rewrite_ = 0;
};

}  // namespace dshost::logger
