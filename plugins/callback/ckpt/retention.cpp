#include "retention.hpp"

#include <algorithm>
#include <cmath>
#include <span>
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

std::vector<int64_t> to_progressions(const std::vector<int64_t>& steps) {
  std::vector<int64_t> triples;
  for (size_t first = 0, end = 0; first < steps.size(); first = end) {
    end = first + 1;
    const int64_t distance = end < steps.size() ? steps[end] - steps[first] : 0;
    while (end < steps.size() && steps[end] - steps[end - 1] == distance) ++end;
    triples.insert(triples.end(), {steps[first], distance, static_cast<int64_t>(end - first)});
  }
  return triples;
}

std::vector<int64_t> from_progressions(const std::vector<int64_t>& triples) {
  std::vector<int64_t> steps;
  for (size_t at = 0; at + 2 < triples.size(); at += 3) {
    for (int64_t i = 0; i < triples[at + 2]; ++i)
      steps.push_back(triples[at] + i * triples[at + 1]);
  }
  return steps;
}

Verdict judge(const Retention& rules, const std::vector<Stored>& stored, int64_t committed) {
  const std::span safe(stored.begin(),
                       std::ranges::upper_bound(stored, committed, {}, &Stored::step));
  const auto lists = [](const std::vector<int64_t>& steps, int64_t step) {
    return std::ranges::find(steps, step) != steps.end();
  };

  Verdict verdict;
  const auto best = std::ranges::find_if(rules.best.steps, [&](int64_t step) {
    return std::ranges::binary_search(safe, step, {}, &Stored::step);
  });
  if (best != rules.best.steps.end()) verdict.best = *best;

  bool can_resume = false;
  int64_t newer = 0;
  for (size_t i = safe.size(); i-- > 0;) {
    const auto [step, resumable] = safe[i];
    const bool is_recent =
        !lists(rules.recovery, step) && (rules.newest == Retention::kAll || newer++ < rules.newest);
    const bool is_resume_point = resumable && !std::exchange(can_resume, true);
    if (!is_recent && !is_resume_point && !std::ranges::binary_search(rules.permanent, step) &&
        !lists(rules.best.steps, step)) {
      verdict.remove.push_back(step);
    }
  }
  std::ranges::reverse(verdict.remove);
  return verdict;
}

}  // namespace dshost::ckpt
