// A file of rows, which a resume cuts back. Its methods throw std::system_error.
#pragma once

#include "file.hpp"

namespace dshost::logger {

// A place in the file. The row that ends there tells this history from any other.
struct Mark {
  int64_t length = 0;
  std::string last_row;  // empty at the start of the file
};

class History {
 public:
  // Follow it with cut_to or cut_after.
  explicit History(const std::filesystem::path& path) : file_(path) {}

  [[nodiscard]] const Mark& end() const { return end_; }
  [[nodiscard]] bool holds(const Mark& mark) const;
  // Until `visit` returns false. It passes over lines that are no rows.
  void for_each_row(const std::function<bool(std::string_view)>& visit) const;

  void cut_to(Mark mark);
  // Keeps the whole rows up to and including that step.
  void cut_after(int64_t step);
  // The row has reached the kernel when this returns.
  void append(std::string_view row);

 private:
  File file_;
  Mark end_;
};

}  // namespace dshost::logger
