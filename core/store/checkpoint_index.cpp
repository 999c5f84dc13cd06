#include "core/store/checkpoint_index.hpp"

#include <dshost/run.h>

#include <algorithm>
#include <stdexcept>

namespace dshost::store {
namespace {

bool can_resume(uint32_t reasons) { return (reasons & DSH_REQUEST_WEIGHTS_ONLY) == 0; }

}  // namespace

CheckpointIndex::CheckpointIndex(const CheckpointStore& store, const std::string& run_id)
    : store_(&store), checkpoints_(store.list(run_id)), links_(store.links()) {}

void CheckpointIndex::add(int64_t step, uint32_t reasons) {
  checkpoints_[step] = reasons;
  being_read_.erase(step);
  std::erase_if(being_read_, [&](int64_t each) { return store_->remove(each, links_); });
}

void CheckpointIndex::remove(int64_t step) {
  if (can_resume(reasons_of(step)) && !can_resume_after(step)) {
    throw std::invalid_argument("the checkpoint of step " + std::to_string(step) +
                                " is the newest that can resume the run, and must stay");
  }
  checkpoints_.erase(step);
  if (!store_->remove(step, links_)) being_read_.insert(step);
}

void CheckpointIndex::link(const std::string& name, int64_t step) {
  std::ignore = reasons_of(step);
  // Somebody has deleted it by hand, which is no reason to end the run.
  if (!exists(store_->path_of(step))) {
    checkpoints_.erase(step);
    return;
  }
  store_->link(name, step);
  links_.insert(name);
}

uint32_t CheckpointIndex::reasons_of(int64_t step) const {
  const auto found = checkpoints_.find(step);
  if (found == checkpoints_.end()) {
    throw std::invalid_argument("this run has made no checkpoint of step " + std::to_string(step));
  }
  return found->second;
}

bool CheckpointIndex::can_resume_after(int64_t step) const {
  return std::any_of(checkpoints_.upper_bound(step), checkpoints_.end(), [&](const auto& later) {
    return can_resume(later.second) && exists(store_->path_of(later.first));
  });
}

}  // namespace dshost::store
