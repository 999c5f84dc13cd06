// The operations that an eager step calls, with their shapes and host numbers. Two steps can share
// a graph only if their traces agree.
#pragma once

#include <c10/core/StorageImpl.h>

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace dshost {

class StepTrace {
 public:
  // Of what `step` calls, on this thread and in its backward pass.
  static StepTrace of(c10::Device device, const std::function<void()>& step);

  // Something else that a graph would freeze.
  void add_call(std::string call) { calls_.insert(std::move(call)); }

  // Why a graph of the earlier step could not stand for this one. Empty if it could.
  [[nodiscard]] std::string difference_from(const StepTrace& earlier) const;

 private:
  struct Observer;
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  // Sorted, since a collective's threads call operations whenever they happen to run.
  std::multiset<std::string> calls_;
  // The weak references keep other storages from taking these addresses.
  std::map<const c10::StorageImpl*, WeakStorage> made_;
  std::set<const c10::StorageImpl*> read_;
};

}  // namespace dshost
