#include "core/store/checkpoint.hpp"

#include <dshost/run.h>

#include <dshost/sdk/checkpoint_link.hpp>
#include <dshost/sdk/safetensors.hpp>

#include "core/store/checkpoint_manifest.hpp"
#include "core/store/layout.hpp"
#include "core/store/reader_lock.hpp"

namespace dshost::store {

namespace fs = std::filesystem;

Checkpoint::Checkpoint(const fs::path& directory)
    : path_(fs::weakly_canonical(follow_checkpoint_link(fs::absolute(directory)))),
      lock_(std::make_shared<const ReaderLock>(path_)) {
  const MappedFile file(path_ / kCheckpointManifestFile);
  try {
    manifest_ = std::make_shared<const Manifest>(parse_manifest(file.text()));
  } catch (const NewerFormatError& error) {
    throw NewerFormatError("cannot read " + file.path().string() + ": " + error.what());
  } catch (const safetensors::FormatError& error) {
    throw std::runtime_error(file.path().string() + " is damaged: " + error.what());
  }
}

void Checkpoint::verify() const {
  // Sizes first: a truncated file is found without reading gigabytes.
  for (const FileReceipt& file : files()) {
    const fs::path path = path_ / file.name;
    std::error_code cause;
    const uintmax_t size = fs::file_size(path, cause);
    if (cause) throw std::system_error(cause, "cannot read " + path.string());
    if (size != file.size) {
      throw std::runtime_error(path.string() + " is damaged: it has " + std::to_string(size) +
                               " bytes, and was written with " + std::to_string(file.size));
    }
  }
  for (const FileReceipt& file : files()) {
    const fs::path path = path_ / file.name;
    if (checksum_file(path) != file.checksum) {
      throw std::runtime_error(path.string() + " is damaged: it does not match its checksum");
    }
  }
}

const fs::path& Checkpoint::path() const { return path_; }
const CheckpointInfo& Checkpoint::info() const { return manifest_->info; }
const std::vector<FileReceipt>& Checkpoint::files() const { return manifest_->files; }
bool Checkpoint::can_resume() const { return (info().reasons & DSH_REQUEST_WEIGHTS_ONLY) == 0; }

std::set<std::string> Checkpoint::section_names() const {
  std::set<std::string> names;
  for (const FileReceipt& file : files()) {
    if (const auto name = section_of(file.name)) names.insert(*name);
  }
  return names;
}

TensorSet Checkpoint::section(const std::string& name) const {
  std::vector<fs::path> paths;
  for (const FileReceipt& file : files()) {
    if (section_of(file.name) == name) paths.push_back(path_ / file.name);
  }
  return TensorSet(paths, lock_);
}

}  // namespace dshost::store
