// A run's checkpoints/ folder. Every method is safe against a kill at any moment.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/store/checkpoint.hpp"
#include "core/store/tensor_writer.hpp"

namespace dshost::store {

// One rank's share of a checkpoint.
struct Snapshot {
  // Section NAME becomes NAME.safetensors on rank 0, and NAME.rank-N.safetensors on the others.
  std::map<std::string, std::vector<Piece>> sections;
  std::map<std::string, std::string> attachments;  // become files/NAME
};

using Warn = std::function<void(const std::string&)>;

// It holds no state but its path, so threads and ranks may each have their own.
class CheckpointStore {
 public:
  explicit CheckpointStore(std::filesystem::path directory);

  [[nodiscard]] std::filesystem::path path_of(int64_t step) const;

  // Finishes or undoes whatever a killed process left. Call it before any rank writes.
  void recover() const;

  // The newest checkpoint that verifies and can resume, with a warning for each damaged one that
  // it passes over. Nothing if there are none at all; throws if there are some and none will do.
  [[nodiscard]] std::optional<Checkpoint> newest_resumable(const Warn& warn) const;
  // The same if weights are enough, but nothing if all are damaged.
  [[nodiscard]] std::optional<Checkpoint> newest(const Warn& warn) const;

  // Those whose manifest is sound and that this run made: the reasons for saving each, by step.
  [[nodiscard]] std::map<int64_t, uint32_t> list(const std::string& run_id) const;
  [[nodiscard]] std::set<std::string> links() const;

  // Writes and syncs a rank's files in a hidden folder, and returns a receipt for `commit`.
  [[nodiscard]] std::string stage(int64_t step, int32_t rank, Snapshot snapshot) const;

  // Publishes the staged files by one rename, replacing an earlier checkpoint of that step, and
  // points `last` at it if it can resume.
  void commit(const CheckpointInfo& info, const std::vector<std::string>& receipts) const;

  // Removes what `stage` left after a failure, which matters on a full disk.
  void abandon(int64_t step) const noexcept;

  // Also removes those of `links` that point at it. Returns false, and does nothing, while it has a
  // reader.
  [[nodiscard]] bool remove(int64_t step, const std::set<std::string>& links) const;
  void link(const std::string& name, int64_t step) const;

  // Moves checkpoints after `step`, damaged or not, into set-aside/, so that a run that went back
  // neither overwrites them nor resumes from them. Returns their new paths.
  std::vector<std::filesystem::path> set_aside_after(int64_t step) const;

 private:
  void repair_last() const;

  std::filesystem::path directory_;
};

}  // namespace dshost::store
