#include "local_run.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <dshost/sdk/checkpoint_link.hpp>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <sstream>

#include "checksum.hpp"

namespace dshost::ckpt {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// What the directory knows of its mirror. The last two begin with the run that they are about.
constexpr const char* kWriterFile = ".mirror-writer";
constexpr const char* kRewindsFile = ".mirror-rewinds";
constexpr const char* kHeldFile = ".mirror-held";

std::string make_writer() {
  std::random_device entropy;
  return std::to_string(entropy()) + "-" + std::to_string(entropy());
}

// Nothing if its manifest is gone or damaged.
std::optional<std::pair<int64_t, CheckpointCopy>> describe(const fs::path& folder) {
  const std::string text = read_text(folder / kCheckpointManifestFile);
  try {
    const json manifest = json::parse(text);
    // One that is damaged must not pass for a new save, and replace the mirror's.
    if (manifest.at("checksum") != checksum_of(text.substr(text.find('\n') + 1)))
      return std::nullopt;
    const std::vector<std::string> reasons = manifest.at("reasons");
    CheckpointCopy copy{.folder = checkpoint_folder(manifest.at("step")),
                        .checksum = manifest.at("checksum"),
                        .resumable = std::ranges::count(reasons, "weights-only") == 0,
                        .files = {{kCheckpointManifestFile, text.size()}}};
    for (const auto& [name, file] : manifest.at("files").items())
      copy.files[name] = file.at("size");
    return std::pair(manifest.at("step").get<int64_t>(), copy);
  } catch (const json::exception&) {
    return std::nullopt;
  }
}

bool is_whole(const fs::path& folder, const CheckpointCopy& checkpoint) {
  return std::ranges::all_of(checkpoint.files, [&](const auto& file) {
    std::error_code gone;
    return fs::file_size(folder / file.first, gone) == file.second;
  });
}

void add_file(const fs::path& run_dir, const std::string& name, Files& files) {
  std::error_code gone;
  if (const uint64_t size = fs::file_size(run_dir / name, gone); !gone) files[name] = size;
}

template <class Iterator>
void add_files(const fs::path& run_dir, const std::string& folder, Files& files) {
  std::error_code gone;
  for (const auto& entry : Iterator(run_dir / folder, gone)) {
    const uint64_t size = entry.file_size(gone);
    const bool is_temporary = entry.path().filename().string().starts_with('.');
    if (!gone && !is_temporary) files[entry.path().lexically_relative(run_dir)] = size;
  }
}

void write_rewinds(const fs::path& run_dir, const Identity& run) {
  std::string text = run.run_id;
  for (const int64_t step : run.rewinds) text += " " + std::to_string(step);
  const fs::path partial = run_dir / (std::string(kRewindsFile) + ".partial");
  write_text(partial, text);
  sync(partial);
  fs::rename(partial, run_dir / kRewindsFile);
  sync(run_dir);
}

std::string held_key(const Identity& run, const std::string& address) {
  return checksum_of(address + "/" + run.folder());
}

}  // namespace

void sync(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  // Some file systems cannot sync a folder.
  const int cause = descriptor >= 0 && (::fsync(descriptor) == 0 || errno == EINVAL) ? 0 : errno;
  if (descriptor >= 0) ::close(descriptor);
  if (cause != 0)
    throw std::system_error(cause, std::generic_category(), "cannot write " + path.string());
}

void link_or_copy(const fs::path& from, const fs::path& to) {
  fs::create_directories(to.parent_path());
  std::error_code refused;
  fs::create_hard_link(from, to, refused);
  if (refused) fs::copy_file(from, to);
}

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

void identify_directory(const fs::path& run_dir, Identity& run) {
  run.run_id = read_text(run_dir / kRunIdFile);
  run.rewinds.clear();
  if (run.run_id.empty()) return;
  if (read_text(run_dir / kWriterFile).empty()) write_text(run_dir / kWriterFile, make_writer());
  std::ifstream(run_dir / kWriterFile) >> run.writer;

  std::istringstream rewinds(read_text(run_dir / kRewindsFile));
  if (std::string id; !(rewinds >> id) || id != run.run_id) return;
  for (int64_t step = 0; rewinds >> step;) run.rewinds.push_back(step);
}

void mark_as_restored(const fs::path& target, const Identity& source) {
  write_text(target / kRunIdFile, source.run_id);
  write_text(target / kWriterFile, make_writer());
  if (!source.rewinds.empty()) write_rewinds(target, source);
}

void note_rewind(const fs::path& run_dir, int64_t step) {
  if (!fs::exists(run_dir / kWriterFile)) return;
  Identity run;
  identify_directory(run_dir, run);
  run.rewinds.push_back(step);
  fs::remove(run_dir / kHeldFile);
  write_rewinds(run_dir, run);
}

void note_held_step(const fs::path& run_dir, const Identity& run, const std::string& address,
                    int64_t step) {
  write_text(run_dir / kHeldFile, held_key(run, address) + " " + std::to_string(step));
}

int64_t held_step(const fs::path& run_dir, const Identity& run, const std::string& address) {
  std::string key;
  int64_t step = -1;
  std::ifstream(run_dir / kHeldFile) >> key >> step;
  return key == held_key(run, address) ? step : -1;
}

std::string checkpoint_folder(int64_t step) {
  return fs::path(kCheckpointsFolder) / numbered("step", step);
}

fs::path best_link() { return fs::path(kCheckpointsFolder) / kBestLink; }

bool is_checkpoint_path(const std::string& path) {
  return path.starts_with(std::string(kCheckpointsFolder) + "/step-");
}

std::optional<CheckpointCopy> find_checkpoint(const fs::path& run_dir, int64_t step) {
  const fs::path folder = run_dir / checkpoint_folder(step);
  const auto described = describe(folder);
  if (!described || described->first != step || !is_whole(folder, described->second))
    return std::nullopt;
  return described->second;
}

Checkpoints find_checkpoints(const fs::path& run_dir) {
  Checkpoints found;
  std::error_code none;
  for (const auto& entry : fs::directory_iterator(run_dir / kCheckpointsFolder, none)) {
    if (!entry.path().filename().string().starts_with("step-")) continue;
    auto described = describe(entry.path());
    if (described && run_dir / described->second.folder == entry.path() &&
        is_whole(entry.path(), described->second)) {
      found.insert(std::move(*described));
    }
  }
  return found;
}

bool has_checkpoints(const fs::path& run_dir) {
  std::error_code none;
  return std::ranges::any_of(
      fs::directory_iterator(run_dir / kCheckpointsFolder, none),
      [](const auto& entry) { return entry.path().filename().string().starts_with("step-"); });
}

std::optional<fs::path> find_set_aside(const fs::path& run_dir, const CheckpointCopy& checkpoint) {
  const std::string name = fs::path(checkpoint.folder).stem();
  std::error_code none;
  for (const auto& entry :
       fs::directory_iterator(run_dir / kCheckpointsFolder / kSetAsideFolder, none)) {
    if (entry.path().stem() != name) continue;
    const auto described = describe(entry.path());
    if (described && described->second.checksum == checkpoint.checksum &&
        is_whole(entry.path(), described->second)) {
      return entry.path();
    }
  }
  return std::nullopt;
}

std::optional<int64_t> find_best(const fs::path& run_dir) {
  const fs::path link = follow_checkpoint_link(run_dir / best_link());
  const auto described = describe(link);
  return described && is_whole(link, described->second) ? std::optional(described->first)
                                                        : std::nullopt;
}

std::optional<int64_t> finished_step(const fs::path& run_dir) {
  const json summary =
      json::parse(read_text(run_dir / kSummaryFile), nullptr, /*allow_exceptions=*/false);
  if (!summary.contains("step") || summary.value("status", "") != "finished") return std::nullopt;
  return summary["step"].get<int64_t>();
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

Files find_records(const fs::path& run_dir, const DeclaredFiles& declared) {
  Files files;
  add_file(run_dir, kConfigFile, files);
  for (const std::string& history : declared.histories) add_file(run_dir, history, files);
  for (const auto& [index, folder] : declared.collections) add_file(run_dir, index, files);
  for (const std::string& log : declared.logs) {
    // A log is either a file or a folder.
    add_file(run_dir, log, files);
    add_files<fs::recursive_directory_iterator>(run_dir, log, files);
  }
  for (const std::string& outbox : declared.outboxes) {
    add_files<fs::directory_iterator>(run_dir, outbox, files);
  }
  return files;
}

Files find_collected(const fs::path& run_dir, const DeclaredFiles& declared) {
  Files files;
  for (const auto& [index, folder] : declared.collections) {
    add_files<fs::recursive_directory_iterator>(run_dir, folder, files);
    files.erase(index);
  }
  return files;
}

std::set<std::string> find_indexed(const fs::path& run_dir, const DeclaredFiles& declared,
                                   const std::string& index, uint64_t offset) {
  if (!declared.collections.contains(index)) return {};
  const std::string& folder = declared.collections.at(index);
  std::set<std::string> names;
  std::ifstream rows(run_dir / index);
  rows.seekg(static_cast<std::streamoff>(offset));
  for (std::string line; std::getline(rows, line);) {
    const json row = json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!row.contains("file") || !row["file"].is_string()) continue;
    const std::string name = (fs::path(folder) / row["file"].get<std::string>()).lexically_normal();
    if (name.starts_with(folder + "/")) names.insert(name);
  }
  return names;
}

}  // namespace dshost::ckpt
