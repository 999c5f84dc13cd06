// One committed checkpoint on disk.
#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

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
};

}  // namespace dshost::store
