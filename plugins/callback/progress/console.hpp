// Standard error: a terminal with one line that is redrawn, or else a log of timestamped lines.
#pragma once

#include <string>
#include <vector>

#include "text.hpp"

namespace dshost::progress {

class Console {
 public:
  Console();

  [[nodiscard]] bool is_terminal() const { return terminal_; }

  // On a terminal, whatever comes next replaces it.
  void show(const Status& status) const;
  // A line that stays. On a terminal it wraps between items.
  void print(const std::vector<std::string>& items) const;
  void clear() const;

 private:
  bool terminal_;
  bool unicode_;
};

}  // namespace dshost::progress
