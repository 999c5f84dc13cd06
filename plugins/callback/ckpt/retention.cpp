#include "retention.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

namespace dshost::ckpt {

bool Ranking::offer(int64_t step, double cost, size_t capacity) {
  if (!std::isfinite(cost)) return false;
  forget(step);  // skipped updates can bring one step to validation twice
  const auto place = std::ranges::upper_bound(costs, cost) - costs.begin();
  steps.insert(steps.begin() + place, step);
  costs.insert(costs.begin() + place, cost);
  truncate(capacity);
  return std::cmp_less(place, capacity);
}

void Ranking::forget(int64_t step) {
  const auto found = std::ranges::find(steps, step);
  if (found == steps.end()) return;
  costs.erase(costs.begin() + (found - steps.begin()));
  steps.erase(found);
}

void Ranking::truncate(size_t capacity) {
  steps.resize(std::min(steps.size(), capacity));
  costs.resize(steps.size());
}

Verdict judge(const Retention& rules, const std::vector<Stored>& stored, int64_t committed) {
  std::vector<int64_t> steps;
  std::optional<int64_t> resume_point;
  for (const auto& [step, resumable] : stored) {
    if (step > committed) break;
    steps.push_back(step);
    if (resumable) resume_point = step;
  }

  Verdict verdict;
  const auto best = std::ranges::find_first_of(rules.best.steps, steps);
  if (best != rules.best.steps.end()) verdict.best = *best;
  if (rules.newest == Retention::kAll) return verdict;

  std::set<int64_t> kept(rules.permanent.begin(), rules.permanent.end());
  kept.insert(rules.best.steps.begin(), rules.best.steps.end());
  if (resume_point) kept.insert(*resume_point);
  for (int64_t i = 0; i < std::ssize(steps) - rules.newest; ++i) {
    if (!kept.contains(steps[i])) verdict.remove.push_back(steps[i]);
  }
  return verdict;
}

}  // namespace dshost::ckpt
