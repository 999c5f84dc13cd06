#include <algorithm>
#include <array>
#include <dshost/sdk/subprocess.hpp>
#include <nlohmann/json.hpp>
#include <span>
#include <sstream>
#include <utility>

#include "destination.hpp"
#include "local_run.hpp"

namespace dshost::ckpt {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr int kNoSuchDirectory = 3;  // rclone's exit status
constexpr size_t kNowhere = std::string::npos;
constexpr std::string_view kHidden = "***";

bool names_a_secret(std::string_view variable) {
  return variable.starts_with("RCLONE_") && !variable.ends_with("_FILE") &&
         std::ranges::any_of(std::array{"PASS", "SECRET", "TOKEN", "KEY", "SAS", "CREDENTIALS"},
                             [&](const char* word) { return variable.find(word) != kNowhere; });
}

// A trash would keep every deleted checkpoint, at the cost of the quota.
constexpr std::array kDeleteForGood{
    "RCLONE_B2_HARD_DELETE=true",         "RCLONE_DRIVE_USE_TRASH=false",
    "RCLONE_JOTTACLOUD_HARD_DELETE=true", "RCLONE_MEGA_HARD_DELETE=true",
    "RCLONE_SUGARSYNC_HARD_DELETE=true",  "RCLONE_YANDEX_HARD_DELETE=true"};
// Otherwise each upload first tries to create the bucket, which many keys may not do.
constexpr std::array kTrustTheBucket{"RCLONE_S3_NO_CHECK_BUCKET=true",
                                     "RCLONE_GCS_NO_CHECK_BUCKET=true",
                                     "RCLONE_AZUREBLOB_NO_CHECK_CONTAINER=true"};

// Variables, since a release of rclone refuses the flags that it does not know. The user's own win.
void add_defaults(std::span<const char* const> assignments, Words& command) {
  for (const std::string assignment : assignments) {
    const char* own = std::getenv(assignment.substr(0, assignment.find('=')).c_str());
    if (own == nullptr || *own == '\0') command.push_back(assignment);
  }
}

// Its last entry sums up, in one line or several after a timestamp, and ends with the cause.
std::string last_words(const std::string& log) {
  constexpr size_t kTimestamp = std::string_view("2000/01/01 00:00:00 ").size();
  constexpr size_t kKeptAtEachEnd = 400;
  std::string entry;
  std::istringstream lines(log);
  for (std::string line; std::getline(lines >> std::ws, line);) {
    const bool begins_entry = line.size() > kTimestamp && line[4] == '/' && line[13] == ':';
    entry = begins_entry ? line.substr(kTimestamp) : entry + (entry.empty() ? "" : " ") + line;
  }
  entry = without_secrets(entry);
  if (entry.size() > 2 * kKeptAtEachEnd) {
    entry.replace(kKeptAtEachEnd, entry.size() - 2 * kKeptAtEachEnd, " ... ");
  }
  return entry;
}

// Paths in the run directory are valid only in this process; see dshost/directory.h.
std::string for_another_process(const fs::path& path) { return fs::weakly_canonical(path); }

class Rclone : public Destination {
 public:
  Rclone(std::string remote, fs::path scratch, std::stop_token stop)
      : remote_(std::move(remote)), scratch_(std::move(scratch)), stop_(std::move(stop)) {
    if (!remote_.ends_with(':') && !remote_.ends_with('/')) remote_ += '/';
  }

  Files list(const std::string& folder, int depth) override {
    // With a limit, a bucket is listed one folder at a time.
    return read_listing(
        folder, depth == kAnyDepth ? Words{} : Words{"--max-depth=" + std::to_string(depth)});
  }

  Files find(const std::string& folder, const Files& files) override {
    return read_listing(folder, {choose(files), "--no-traverse"});
  }

  void upload(const fs::path& from, const std::string& folder, const Files& files) override {
    copy(for_another_process(from), remote_ + folder, files);
  }

  void download(const std::string& folder, const fs::path& to, const Files& files) override {
    copy(remote_ + folder, for_another_process(to), files);
  }

  void remove(const std::string& folder, const Files& files) override {
    if (files.empty()) return;
    run({"delete", choose(files), "--no-traverse"}, {remote_ + folder});
  }

  void tidy(const std::string& folder) override {
    run({"rmdirs", "--leave-root"}, {remote_ + folder});
  }

 private:
  Files read_listing(const std::string& folder, Words words) {
    // Every round begins with one, so this is where an absent server is found out.
    words.insert(words.begin(), {"lsjson", "--recursive", "--files-only", "--no-modtime",
                                 "--no-mimetype", "--low-level-retries=2"});
    const std::string listing = run(words, {remote_ + folder}, /*may_be_absent=*/true);
    may_lack_bucket_ = listing.empty();
    Files files;
    if (listing.empty()) return files;
    for (const auto& entry : nlohmann::json::parse(listing)) {
      files[entry.at("Path")] = entry.at("Size");
    }
    return files;
  }

  // Many remotes compare only sizes, and would take what a failed attempt left for the real thing.
  void copy(const std::string& from, const std::string& to, const Files& files) const {
    if (files.empty()) return;
    run({"copy", choose(files), "--ignore-times", "--no-traverse", "--local-no-check-updated"},
        {from, to});
  }

  // Unlike a filter, this list holds no patterns.
  std::string choose(const Files& files) const {
    std::string lines;
    for (const auto& [name, size] : files) lines += name + "\n";
    write_text(scratch_ / "files", lines);
    return "--files-from-raw=" + for_another_process(scratch_ / "files");
  }

  std::string run(Words words, const Words& paths, bool may_be_absent = false) const {
    const std::string action = "rclone " + words.front();
    Words launch{"env"};
    add_defaults(kDeleteForGood, launch);
    if (!may_lack_bucket_) add_defaults(kTrustTheBucket, launch);
    launch.emplace_back("rclone");
    words.insert(words.begin(), launch.begin(), launch.end());
    // These also undo what RCLONE_* variables may say for a person at a terminal.
    words.insert(words.end(),
                 {"--retries=1", "--contimeout=15s", "--timeout=1m", "--ask-password=false",
                  "--progress=false", "--interactive=false", "--dry-run=false", "--stats=0", "--"});
    words.insert(words.end(), paths.begin(), paths.end());
    Subprocess rclone(std::move(words));
    const std::optional<int> status = rclone.wait([&] { return stop_.stop_requested(); });
    if (status == 0) return rclone.output();
    if (status == kNoSuchDirectory && may_be_absent) return "";
    const std::string cause = last_words(rclone.errors());
    throw std::runtime_error(action + (cause.empty() ? " was interrupted" : ": " + cause));
  }

  std::string remote_;
  fs::path scratch_;
  std::stop_token stop_;
  bool may_lack_bucket_ = false;
};

}  // namespace

std::unique_ptr<Destination> open_rclone(const std::string& remote, const fs::path& scratch,
                                         const std::stop_token& stop) {
  return std::make_unique<Rclone>(remote, scratch, stop);
}

std::string without_secrets(std::string text) {
  constexpr size_t kShortestSecret = 6;  // so that "true" and "1" stay readable
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable(*entry);
    const size_t equals = variable.find('=');
    const std::string_view value = variable.substr(equals + 1);
    if (!names_a_secret(variable.substr(0, equals)) || value.size() < kShortestSecret) continue;
    for (size_t at = 0; (at = text.find(value, at)) != kNowhere; at += kHidden.size()) {
      text.replace(at, value.size(), kHidden);
    }
  }
  for (size_t url = 0; (url = text.find("://", url)) != kNowhere;) {
    url += 3;
    const size_t end = std::min(text.find_first_of(" \"", url), text.size());
    std::string rest = text.substr(url, end - url);
    if (const size_t at = rest.rfind('@'); at != kNowhere) rest.replace(0, at, kHidden);
    if (const size_t query = rest.find('?'); query != kNowhere) {
      rest.replace(query + 1, kNowhere, kHidden);
    }
    text.replace(url, end - url, rest);
  }
  return text;
}

}  // namespace dshost::ckpt
