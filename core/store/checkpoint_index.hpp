// A run's own checkpoints, as its retention sees them. The disk is listed once, so a save costs the
// same however many are kept.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "core/store/checkpoint_store.hpp"

namespace dshost::store {

class CheckpointIndex {
 public:
  CheckpointIndex(const CheckpointStore& store, const std::string& run_id);

  // The reasons for which each was saved, by step.
  [[nodiscard]] const std::map<int64_t, uint32_t>& checkpoints() const { return checkpoints_; }

  void add(int64_t step, uint32_t reasons);

  // Refuses the newest that can resume. One that has a reader leaves the index at once, and the
  // disk after a later `add`.
  void remove(int64_t step);
  void link(const std::string& name, int64_t step);

 private:
  [[nodiscard]] uint32_t reasons_of(int64_t step) const;
  [[nodiscard]] bool can_resume_after(int64_t step) const;

  const CheckpointStore* store_;
  std::map<int64_t, uint32_t> checkpoints_;
  std::set<std::string> links_;
  std::set<int64_t> being_read_;
};

}  // namespace dshost::store
