#include "history.hpp"

#include <utility>

#include "row.hpp"

namespace dshost::logger {
namespace {

void advance(Mark& mark, std::string_view row) {
  mark.length += std::ssize(row);
  mark.last_row = row;
}

}  // namespace

bool History::holds(const Mark& mark) const {
  if (mark.last_row.empty()) return mark.length == 0;
  const int64_t start = mark.length - std::ssize(mark.last_row);
  return start >= 0 && file_.read(start, mark.last_row.size()) == mark.last_row;
}

void History::for_each_row(const std::function<bool(std::string_view)>& visit) const {
  file_.for_each_line([&](std::string_view line) { return !step_of_row(line) || visit(line); });
}

void History::cut_to(Mark mark) {
  end_ = std::move(mark);
  file_.cut_to(end_.length);
}

void History::cut_after(int64_t step) {
  Mark kept;
  file_.for_each_line([&](std::string_view line) {
    const auto found = step_of_row(line);
    if (!found || *found > step) return false;
    advance(kept, line);
    return true;
  });
  cut_to(std::move(kept));
}

void History::append(std::string_view row) {
  advance(end_, row);
  file_.append(row);
  file_.flush();
}

}  // namespace dshost::logger
