#include <algorithm>
#include <array>
#include <dshost/sdk/subprocess.hpp>
#include <nlohmann/json.hpp>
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

// Its last line sums up, after a timestamp.
std::string last_words(const std::string& log) {
  constexpr size_t kTimestamp = std::string_view("2000/01/01 00:00:00 ").size();
  constexpr size_t kLongest = 500;
  std::string line = without_secrets(log.substr(log.rfind('\n') + 1));
  if (line.size() > kTimestamp && line[4] == '/' && line[13] == ':') line.erase(0, kTimestamp);
  return line.substr(0, kLongest);
}

class Rclone : public Destination {
 public:
  Rclone(std::string remote, fs::path scratch, std::stop_token stop)
      : remote_(std::move(remote)), scratch_(std::move(scratch)), stop_(std::move(stop)) {
    if (!remote_.ends_with(':') && !remote_.ends_with('/')) remote_ += '/';
  }

  Files list(const std::string& folder, int depth) override {
    // Every round begins with a listing, so this is where an absent server is found out.
    Words words{"lsjson",       "--recursive",   "--files-only",
                "--no-modtime", "--no-mimetype", "--low-level-retries=2"};
    // With a limit, a bucket is listed one folder at a time.
    if (depth != kAnyDepth) words.push_back("--max-depth=" + std::to_string(depth));
    const std::string listing = run(words, {remote_ + folder}, /*may_be_absent=*/true);
    Files files;
    if (listing.empty()) return files;
    for (const auto& entry : nlohmann::json::parse(listing)) {
      files[entry.at("Path")] = entry.at("Size");
    }
    return files;
  }

  void upload(const fs::path& from, const std::string& folder, const Files& files) override {
    copy(from, remote_ + folder, files);
  }

  void download(const std::string& folder, const fs::path& to, const Files& files) override {
    copy(remote_ + folder, to, files);
  }

  void remove(const std::string& folder, const Files& files) override {
    if (files.empty()) return;
    run({"delete", choose(files)}, {remote_ + folder});
    const auto is_nested = [](const auto& file) { return file.first.find('/') != kNowhere; };
    if (std::ranges::any_of(files, is_nested)) run({"rmdirs", "--leave-root"}, {remote_ + folder});
  }

 private:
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
    return "--files-from-raw=" + (scratch_ / "files").string();
  }

  std::string run(Words words, const Words& paths, bool may_be_absent = false) const {
    const std::string action = "rclone " + words.front();
    words.insert(words.begin(), "rclone");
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
