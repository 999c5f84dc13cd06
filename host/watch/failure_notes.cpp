#include "host/watch/failure_notes.hpp"

#include <fcntl.h>

#include <fstream>
#include <sstream>
#include <thread>

#include "host/base/descriptor.hpp"

namespace dshost::host {
namespace {

namespace fs = std::filesystem;

// Thousands of launchers may be looking at one file server.
constexpr std::chrono::seconds kLookInterval{1};
constexpr int kMostNotes = 8;

std::string identify_job(const Placement& placement) {
  const std::string job =
      placement.job_id + " " + placement.host + " " + std::to_string(placement.port);
  return std::to_string(std::hash<std::string>{}(job));
}

std::string describe_silence(int first_rank, int count) {
  const std::string first = std::to_string(first_rank);
  return "\n  " +
         (count == 1
              ? "rank " + first + " is"
              : "ranks " + first + " to " + std::to_string(first_rank + count - 1) + " are") +
         " unreachable: that node or dshost process is down, frozen or not started";
}

}  // namespace

FailureNotes::FailureNotes(const fs::path& logs, Topology topology)
    : folder_(logs / "stalls"),
      topology_(std::move(topology)),
      job_(identify_job(topology_.placement)) {
  std::error_code ignored;
  if (topology_.placement.process == 0) {
    fs::remove_all(folder_, ignored);
  } else {
    // Process 0 may be slow to start.
    fs::remove(verdict(), ignored);
    withdraw();
  }
}

bool FailureNotes::update(const std::vector<RankEnd>& ranks) {
  if (topology_.placement.process_count == 1) return false;
  if (std::ranges::all_of(ranks, &RankEnd::is_orderly)) {
    if (posted_) withdraw();
    return false;
  }
  const std::string note = describe_for_others(ranks);
  const auto now = std::chrono::steady_clock::now();
  if (note == posted_ && now < next_look_) return false;
  next_look_ = now + kLookInterval;
  const fs::path mine = note_of(topology_.placement.process);
  if (read(mine) != note) post(mine, note);
  posted_ = note;
  return read(verdict()).has_value();
}

std::optional<Failure> FailureNotes::conclude(const std::vector<RankEnd>& ends) {
  update(ends);
  std::optional<Failure> failure = find_root_cause(ends);
  if (!failure || topology_.placement.process_count == 1) return failure;
  if (failure->blame == Blame::kOthers) {
    // By then the ranks that were only waiting have failed too, and their launchers have said so.
    std::this_thread::sleep_for(kGrace + kLookInterval);
    failure->report += ask_the_others();
  }
  if (const auto earlier = read(verdict()); !earlier) {
    post(verdict(), failure->report);
  } else if (failure->blame == Blame::kStuck) {
    failure->report = *earlier;
  }
  return failure;
}

std::string FailureNotes::ask_the_others() const {
  std::string text;
  int notes = 0;
  for (int process = 0; process < topology_.placement.process_count; ++process) {
    if (process == topology_.placement.process) continue;
    const std::string note =
        read(note_of(process))
            .value_or(describe_silence(process * topology_.ranks, topology_.ranks));
    if (!note.empty() && ++notes <= kMostNotes) text += note;
  }
  if (notes > kMostNotes) {
    text += "\n  and the ranks of " + count_of(notes - kMostNotes, "more launcher");
  }
  return text;
}

fs::path FailureNotes::note_of(int process) const {
  return folder_ / (job_ + ".process-" + std::to_string(process));
}

// Whole or not at all, but not synced: a note is of no use after a power cut.
void FailureNotes::post(const fs::path& file, const std::string& text) const {
  std::error_code ignored;
  fs::create_directory(folder_, ignored);
  const fs::path draft = note_of(topology_.placement.process) += ".draft";
  std::ofstream out(draft);
  out << text;
  out.close();
  if (out) fs::rename(draft, file, ignored);
  fs::remove(draft, ignored);
}

void FailureNotes::withdraw() {
  std::error_code ignored;
  fs::remove(note_of(topology_.placement.process), ignored);
  fs::remove(folder_, ignored);  // only if empty
  posted_.reset();
}

std::optional<std::string> FailureNotes::read(const fs::path& file) const {
  // NFS remembers that a file was missing until its folder is opened again.
  const Descriptor refresh(::open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const std::ifstream in(file);
  if (!in) return std::nullopt;
  std::ostringstream text;
  text << in.rdbuf();
  return text.str();
}

}  // namespace dshost::host
