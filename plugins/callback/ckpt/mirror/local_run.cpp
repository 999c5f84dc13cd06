#include "local_run.hpp"

#include <dshost/replica.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <sstream>

namespace dshost::ckpt {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::array kRecords{"config.json", "metrics.jsonl", "metrics.csv", "media/index.jsonl"};
constexpr const char* kJournalFolder = "mlflow";
constexpr std::array kMediaFolders{"media/", "tensorboard/"};

constexpr const char* kWriterFile = ".mirror-writer";

std::string make_writer() {
  std::random_device entropy;
  return std::to_string(entropy()) + "-" + std::to_string(entropy());
}

// Nothing if its manifest is gone or damaged.
std::optional<std::pair<int64_t, CheckpointCopy>> describe(const fs::path& folder) {
  const std::string text = read_text(folder / kManifest);
  try {
    const json manifest = json::parse(text);
    const std::vector<std::string> reasons = manifest.at("reasons");
    CheckpointCopy copy{.folder = "checkpoints/" + numbered("step", manifest.at("step")),
                        .checksum = manifest.at("checksum"),
                        .resumable = std::ranges::count(reasons, "weights-only") == 0,
                        .files = {{kManifest, text.size()}}};
    for (const auto& [name, file] : manifest.at("files").items())
      copy.files[name] = file.at("size");
    return std::pair(manifest.at("step").get<int64_t>(), copy);
  } catch (const json::exception&) {
    return std::nullopt;
  }
}

bool is_whole(const fs::path& run_dir, const CheckpointCopy& checkpoint) {
  return std::ranges::all_of(checkpoint.paths(), [&](const auto& file) {
    std::error_code gone;
    return fs::file_size(run_dir / file.first, gone) == file.second;
  });
}

// For files that are replaced, never changed. Not every file system has hard links.
void link_or_copy(const fs::path& from, const fs::path& to) {
  fs::create_directories(to.parent_path());
  std::error_code refused;
  fs::create_hard_link(from, to, refused);
  if (refused) fs::copy_file(from, to);
}

void add_files(const fs::path& run_dir, const std::string& folder, Files& files) {
  std::error_code gone;
  for (const auto& entry : fs::recursive_directory_iterator(run_dir / folder, gone)) {
    const uint64_t size = entry.file_size(gone);
    const bool is_temporary = entry.path().filename().string().starts_with('.');
    if (!gone && !is_temporary) files[entry.path().lexically_relative(run_dir)] = size;
  }
}

}  // namespace

std::string read_text(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

void write_text(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  if (!(std::ofstream(path) << text).flush()) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
  }
}

void identify_directory(Identity& run) {
  const fs::path directory = run.directory;
  run.run_id = read_text(directory / DSH_RUN_ID_FILE);
  if (run.run_id.empty()) return;
  if (read_text(directory / kWriterFile).empty())
    write_text(directory / kWriterFile, make_writer());
  std::ifstream(directory / kWriterFile) >> run.writer >> run.predecessor;
}

void mark_as_restored(const fs::path& target, const Identity& source) {
  write_text(target / DSH_RUN_ID_FILE, source.run_id);
  write_text(target / kWriterFile, make_writer() + " " + source.writer);
}

int64_t newest_step(const std::map<int64_t, CheckpointCopy>& checkpoints) {
  return checkpoints.empty() ? -1 : checkpoints.rbegin()->first;
}

std::map<int64_t, CheckpointCopy> find_checkpoints(const fs::path& run_dir) {
  std::map<int64_t, CheckpointCopy> found;
  std::error_code none;
  for (const auto& entry : fs::directory_iterator(run_dir / "checkpoints", none)) {
    if (!entry.path().filename().string().starts_with("step-")) continue;
    auto described = describe(entry.path());
    if (described && run_dir / described->second.folder == entry.path() &&
        is_whole(run_dir, described->second)) {
      found.insert(std::move(*described));
    }
  }
  return found;
}

std::optional<int64_t> find_best(const fs::path& run_dir) {
  const auto described = describe(run_dir / "checkpoints" / "best");
  return described ? std::optional(described->first) : std::nullopt;
}

int64_t finished_step(const fs::path& run_dir) {
  const json summary =
      json::parse(read_text(run_dir / kSummary), nullptr, /*allow_exceptions=*/false);
  return summary.contains("step") ? summary["step"].get<int64_t>() : INT64_MAX;
}

bool pin_checkpoint(const fs::path& run_dir, const CheckpointCopy& checkpoint,
                    const fs::path& target) {
  const fs::path source = run_dir / checkpoint.folder;
  const auto is_unchanged = [&] {
    const auto now = describe(source);
    return now && now->second == checkpoint;
  };
  try {
    for (const auto& [name, size] : checkpoint.files) link_or_copy(source / name, target / name);
  } catch (const fs::filesystem_error&) {
    if (is_unchanged()) throw;
    return false;
  }
  return is_unchanged();
}

Files pin_records(const fs::path& run_dir, const fs::path& target) {
  Files files;
  add_files(run_dir, kJournalFolder, files);
  // Artifacts wait in folders there, and go as they are sent.
  std::erase_if(files, [](const auto& file) { return std::ranges::count(file.first, '/') > 1; });
  for (const char* name : kRecords) {
    if (fs::exists(run_dir / name)) files[name];
  }
  for (const auto& [name, size] : files) {
    fs::create_directories((target / name).parent_path());
    fs::copy_file(run_dir / name, target / name);
  }
  // A run that is being extended has no summary, and final weights that are out of date.
  for (const char* name : {kSummary, kFinalWeights}) {
    if (!fs::exists(run_dir / name)) break;
    link_or_copy(run_dir / name, target / name);
    files[name];
  }
  for (auto& [name, size] : files) size = fs::file_size(target / name);
  return files;
}

bool is_media(const std::string& path) {
  return std::ranges::count(kRecords, path) == 0 &&
         std::ranges::any_of(kMediaFolders, [&](const char* top) { return path.starts_with(top); });
}

Files find_media(const fs::path& run_dir) {
  Files files;
  for (const char* folder : kMediaFolders) add_files(run_dir, folder, files);
  std::erase_if(files, [](const auto& file) { return !is_media(file.first); });
  return files;
}

}  // namespace dshost::ckpt
