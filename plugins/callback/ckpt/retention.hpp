// Which checkpoints to keep. Nothing here touches the disk or the run.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace dshost::ckpt {

// The best-scored steps, best first. Among equals the earlier step ranks higher.
struct Ranking {
  std::vector<int64_t> steps;
  std::vector<double> costs;  // lower is better

  // Returns whether the step is now among the `capacity` best. A non-finite cost never is.
  bool offer(int64_t step, double cost, size_t capacity);
  void forget(int64_t step);
  void truncate(size_t capacity);
};

// The rules in force when a checkpoint was saved. They are saved in it, and applied once it is
// committed: later scores may belong to checkpoints that never reach the disk.
struct Retention {
  static constexpr int64_t kAll = -1;

  int64_t newest = kAll;  // how many to keep for being recent
  Ranking best;
  std::vector<int64_t> permanent;  // in order
  // Saved only because nothing else had been for long. They are not among the newest, and last
  // only until a later checkpoint can resume the run.
  std::vector<int64_t> recovery;
};

// Evenly spaced steps as (first, distance, count), so that a checkpoint does not grow with their
// number.
std::vector<int64_t> to_progressions(const std::vector<int64_t>& steps);
std::vector<int64_t> from_progressions(const std::vector<int64_t>& triples);

struct Stored {
  int64_t step = 0;
  bool resumable = true;
};

struct Verdict {
  std::optional<int64_t> best;
  std::vector<int64_t> remove;
};

// What to do with `stored`, which is in order of step, now that the checkpoint of step `committed`
// is safe. Later ones are left to their own rules, and the newest that can resume always stays.
Verdict judge(const Retention& rules, const std::vector<Stored>& stored, int64_t committed);

}  // namespace dshost::ckpt
