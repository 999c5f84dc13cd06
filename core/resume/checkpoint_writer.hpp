// Writes a rank's snapshots in the background, and offers the run's checkpoints to plugins.
#pragma once

#include <dshost/checkpoints.h>

#include <functional>
#include <future>
#include <optional>
#include <string>

#include "core/run/events.hpp"
#include "core/run/ranks.hpp"
#include "core/run/service.hpp"
#include "core/store/checkpoint_index.hpp"

namespace dshost {

class CheckpointWriter {
 public:
  CheckpointWriter(const Job& job, const Ranks& ranks, Events& events);

  void set_run_id(std::string run_id) {
    run_id_ = std::move(run_id);
    index_.reset();
  }
  [[nodiscard]] const store::CheckpointStore& store() const { return store_; }
  // As plugins get it, who may pass it to other processes.
  [[nodiscard]] std::filesystem::path public_path_of(int64_t step) const;

  // Every rank calls it, with no write under way. `check` runs first, in the background, and
  // throws to keep the checkpoint from being published.
  void start(store::CheckpointInfo info, store::Snapshot snapshot, std::function<void()> check);

  // Both rethrow the failure of a write, and send COMMITTED for one that has succeeded.
  void poll();
  void wait();

  // For a rank that has failed: the checkpoint under way is still good, and may be the newest.
  void finish_quietly() noexcept;

 private:
  using CheckpointsService = Service<dsh_checkpoints, CheckpointWriter>;

  void write(const store::CheckpointInfo& info, store::Snapshot snapshot, int64_t serial) const;

  store::CheckpointIndex& index();
  void list(void (*visit)(void*, const dsh_checkpoint*), void* visitor);
  void remove(int64_t step);
  void link(const char* name, int64_t step);

  const Ranks* ranks_;
  Events* events_;
  std::vector<std::filesystem::path> histories_;
  store::CheckpointStore store_;
  std::optional<store::CheckpointIndex> index_;  // once a plugin has asked
  CheckpointsService service_;
  std::string run_id_;
  int64_t serial_ = 0;
  store::CheckpointInfo writing_;
  std::future<void> write_;
};

}  // namespace dshost
