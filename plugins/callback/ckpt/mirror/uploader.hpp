// Brings a run's folder in the mirror up to date, one round at a time. A round may be cut short at
// any moment: the mirror then holds what it held before, or all that the round was to add.
#pragma once

#include <set>

#include "../retention.hpp"
#include "catalog.hpp"

namespace dshost::ckpt {

// What the run has told the mirror.
struct Orders {
  int64_t revision = 0;  // grows whenever the run has news
  Retention rules;
  int64_t committed = 0;   // the checkpoint that the rules came with
  int64_t first_step = 0;  // where this process began; any later ones from before are undone
};

class Uploader {
 public:
  Uploader(Identity run, std::filesystem::path scratch);

  // Returns whether the mirror now lacks nothing.
  bool run_round(Destination& destination, const Orders& orders);

 private:
  using Checkpoints = std::map<int64_t, CheckpointCopy>;

  Catalog read_catalog(Destination& destination, const Files& listing);
  std::set<int64_t> choose(const std::set<int64_t>& missing, const Checkpoints& local,
                           const Orders& orders);
  bool pin(Catalog& next, const Checkpoints& local, int64_t step, Files& pinned) const;
  bool holds_this_ending(Destination& destination, const Catalog& catalog) const;
  void pin_run_records(Destination& destination, Catalog& next, Files& pinned) const;
  void apply_retention(Catalog& next, const Checkpoints& local, const Orders& orders) const;
  void publish(Destination& destination, Catalog& next, Files pinned);
  void sweep(Destination& destination, const Files& listing) const;
  void copy_media(Destination& destination, const Files& listing);

  Identity run_;
  std::string folder_ = run_.folder();
  std::filesystem::path scratch_;
  std::filesystem::path outbox_ = scratch_ / "outbox";

  Catalog published_;
  std::optional<int64_t> published_revision_;
  std::optional<int64_t> waiting_longest_;
  std::filesystem::file_time_type media_copied_at_ = std::filesystem::file_time_type::clock::now();
};

}  // namespace dshost::ckpt
