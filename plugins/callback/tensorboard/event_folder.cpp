#include "event_folder.hpp"

#include <algorithm>
#include <charconv>

#include "event_file.hpp"

namespace dshost::tensorboard {
namespace {

namespace fs = std::filesystem;

// A name is the prefix, ten digits of seconds, the maker, and what the file holds.
constexpr std::string_view kPrefix = "events.out.tfevents.";
constexpr size_t kDigits = 10;
constexpr std::string_view kMaker = ".dshost.";

std::string name_of(int64_t time, const std::string& ending) {
  std::string digits = std::to_string(time);
  digits.insert(0, kDigits - std::min(kDigits, digits.size()), '0');
  return std::string(kPrefix).append(digits).append(kMaker).append(ending);
}

// 0 for the settings and for other programs' files.
int64_t time_in(const std::string& name) {
  int64_t time = 0;
  if (!name.starts_with(kPrefix)) return time;
  std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), time);
  return name.starts_with(name_of(time, "")) ? time : 0;
}

}  // namespace

EventFolder::EventFolder(fs::path path) : path_(std::move(path)) {
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(path_, absent)) {
    const std::string name = entry.path().filename();
    if (const int64_t time = time_in(name); time > 0) files_[time] = name;
  }
}

fs::path EventFolder::settings_file() const { return path_ / name_of(0, "hparams"); }

fs::path EventFolder::next_file(double time) const {
  const int64_t newest = files_.empty() ? 0 : files_.rbegin()->first;
  return path_ / name_of(std::max(static_cast<int64_t>(time), newest + 1), "values");
}

bool EventFolder::holds(const std::optional<Mark>& mark) const {
  if (!mark) return false;
  const auto found = files_.find(time_in(mark->file));
  return found != files_.end() && found->second == mark->file &&
         fs::file_size(path_ / mark->file) >= mark->length;
}

// Cutting is what makes one curve under every loader: each has its own rule for steps that come
// twice, and none forgets a step that does not come again.
void EventFolder::rewind(const std::optional<Mark>& mark, int64_t step) const {
  const bool marked = holds(mark);
  for (const auto& [time, name] : files_) {
    if (!marked) {
      cut(name, length_through_step(path_ / name, step));
    } else if (time >= time_in(mark->file)) {
      cut(name, name == mark->file ? mark->length : 0);
    }
  }
}

void EventFolder::clear() const {
  for (const auto& [time, name] : files_) cut(name, 0);
}

// An emptied file stays, since a loader may be in the middle of it.
void EventFolder::cut(const std::string& file, uint64_t length) const {
  if (fs::file_size(path_ / file) > length) fs::resize_file(path_ / file, length);
}

}  // namespace dshost::tensorboard
