// One committed checkpoint on disk.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/store/durable_file.hpp"
#include "core/store/tensor_set.hpp"

namespace dshost::store {

// What the loop puts in manifest.json. The store adds the format, the files and the checksums.
struct CheckpointInfo {
  std::string run_id;
  int64_t step = 0;
  int64_t epoch = 0;
  int32_t world_size = 1;
  uint32_t reasons = 0;    // DSH_REQUEST_* bits, written as words; WEIGHTS_ONLY cannot resume
  nlohmann::json metrics;  // the latest value of each
  nlohmann::json settings;
  nlohmann::json loop;  // the loop's own state
};

struct Manifest;
class ReaderLock;

// A checkpoint that a later release wrote. It is not damaged, so nothing may pass over it.
class NewerFormatError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// No retention deletes it while this object, a copy, or one of its sections lives.
class Checkpoint {
 public:
  // Reads and checks the manifest alone. Throws, naming the file and the fault.
  explicit Checkpoint(const std::filesystem::path& directory);

  // Checks every byte of every file. Throws, naming the file and the fault.
  void verify() const;

  [[nodiscard]] const std::filesystem::path& path() const;  // absolute, links resolved
  [[nodiscard]] const CheckpointInfo& info() const;
  [[nodiscard]] bool can_resume() const;

  // What all ranks wrote under one section's name ("model", "optimizer"). Empty if none did.
  [[nodiscard]] TensorSet section(const std::string& name) const;

  [[nodiscard]] std::set<std::string> section_names() const;
  [[nodiscard]] const std::vector<FileReceipt>& files() const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const ReaderLock> lock_;
  std::shared_ptr<const Manifest> manifest_;
};

}  // namespace dshost::store
