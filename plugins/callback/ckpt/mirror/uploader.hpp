// Brings a run's folder in the mirror up to date, one round at a time. A round may be cut short at
// any moment: the mirror then holds what it held before, or all that the round was to add.
//
// An ordinary round costs only as much as is new. A survey looks at everything on both sides: at
// the start, at the end, after any surprise, and whenever the number of rounds has doubled.
#pragma once

#include <set>

#include "../retention.hpp"
#include "declared_files.hpp"
#include "pieces.hpp"

namespace dshost::ckpt {

// What the run has told the mirror.
struct Orders {
  Retention rules;
  int64_t committed = 0;  // the checkpoint that the rules came with, or where this process began
  // Since the last round.
  std::vector<int64_t> saved;
  std::vector<int64_t> removed;  // by retention
  bool has_ended = false;
  // From the start.
  std::set<int64_t> rejected;  // the mirror's checkpoints that were found damaged or abandoned
  std::set<int64_t> spared;    // see CheckpointCopy::is_spared
};

class Uploader {
 public:
  Uploader(Identity run, std::filesystem::path run_dir, std::filesystem::path scratch,
           DeclaredFiles declared);

  // Returns whether the mirror now lacks nothing.
  bool run_round(Destination& destination, const Orders& orders);

  // The newest step that the mirror could resume from after the last round, or -1.
  [[nodiscard]] int64_t resume_point() const { return newest_resumable(catalog_.checkpoints); }

 private:
  // What one round adds.
  struct Parcel {
    Catalog changes;
    Files files;  // in the outbox
  };

  bool is_untouched(Destination& destination) const;
  void survey(Destination& destination, const Orders& orders);
  void read_catalog(Destination& destination, const Files& listing);
  void set_aside_abandoned(const Orders& orders);
  void refuse_if_overtaken(const Orders& orders) const;
  void judge_checkpoints(const Orders& orders);
  void look_again_at(int64_t step);

  std::set<int64_t> choose(const Orders& orders);
  bool pin(int64_t step, Parcel& parcel) const;
  void pin_records(Destination& destination, bool surveys, Parcel& parcel);
  void pin_record(Destination& destination, const std::string& name, bool checks_all,
                  bool sends_all, Parcel& parcel);
  void pin_results(Parcel& parcel) const;
  void apply_retention(const Orders& orders, Catalog& changes);

  void publish(Destination& destination, Parcel parcel);
  void copy_collected(Destination& destination);
  void sweep(Destination& destination);

  Identity run_;
  std::string folder_ = run_.folder();
  std::filesystem::path run_dir_;
  std::filesystem::path scratch_;
  std::filesystem::path outbox_ = scratch_ / "outbox";
  DeclaredFiles declared_;

  uint64_t rounds_ = 0;
  int64_t last_serial_ = 0;
  bool has_published_ = false;
  bool needs_survey_ = true;
  std::optional<int64_t> waiting_longest_;

  // A survey finds these, and the rounds keep them up to date.
  Catalog catalog_;
  bool needs_whole_catalog_ = true;
  int64_t base_ = 0;
  int64_t room_for_amendments_ = 0;  // in bytes
  Checkpoints local_;
  std::set<int64_t> missing_;  // from the mirror
  std::set<int64_t> doomed_;   // by retention
  std::set<int64_t> recovery_;
  std::set<std::string> missing_collected_;
  Files litter_;  // to delete once the published catalog no longer names it
  Files placeholder_;
};

}  // namespace dshost::ckpt
