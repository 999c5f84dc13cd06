// The record of what one run's folder in a mirror holds. A file counts only once a catalog names
// it. Each catalog is a new file, written after all that it names. It is either whole or amends a
// whole one, and the newest whole one holds, with its amendments.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "destination.hpp"

namespace dshost::ckpt {

// Who a run is, and where.
struct Identity {
  std::string run_id;
  std::string directory;  // only a name: files are not reached through it
  std::string host;
  std::string settings;  // those that alter the result, as JSON
  // A job that moves between nodes with disks of their own leaves a directory at the same path on
  // each. This tells them apart.
  std::string writer;
  std::vector<int64_t> rewinds;  // the steps that the run has gone back to on purpose, in order

  // Its folder in the mirror. A copied run directory has the same id, and must not share it.
  [[nodiscard]] std::string folder() const;
  // The earliest step that the run has gone back to without `other` knowing of it.
  [[nodiscard]] std::optional<int64_t> rewind_unknown_to(const Identity& other) const;
  // Whether `other` is a state of the run that it has since gone back on.
  [[nodiscard]] bool supersedes(const Identity& other) const;
};

struct CheckpointCopy {
  std::string folder;    // relative to the run's
  std::string checksum;  // of its manifest: a step can be saved twice
  bool resumable = true;
  Files files;
  bool is_spared = false;  // from retention, which stopped ranking it only because it was lost

  bool operator==(const CheckpointCopy&) const = default;
  // Relative to the run's folder.
  [[nodiscard]] Files paths() const;
};

using Checkpoints = std::map<int64_t, CheckpointCopy>;  // by step

// -1 if there is none.
int64_t newest_resumable(const Checkpoints& checkpoints);

// A stretch of a file that grows.
struct Piece {
  std::string path;
  uint64_t size = 0;
  std::string checksum;    // empty in format 1
  bool is_joined = false;  // it has replaced several
};

using Pieces = std::map<uint64_t, Piece>;  // by their offset in the file

struct Catalog {
  static constexpr int kFormat = 2;

  int format = kFormat;
  // From format 2 on, each start of a run begins above all other numbers in the mirror. So they
  // tell which run was started last, whatever the clocks said.
  int64_t serial = 0;
  Identity run;
  Checkpoints checkpoints;
  std::optional<int64_t> best;
  std::map<std::string, Pieces> files;  // by their path in the run directory
  Files set_aside;                      // neither restored nor ever deleted

  // Only in an amendment.
  std::optional<int64_t> base;  // the serial number of the whole catalog
  std::vector<int64_t> dropped_steps;
  std::vector<std::string> dropped_files;

  Files sources;  // the catalog files that it consists of; not written

  [[nodiscard]] std::string file_name() const;
  [[nodiscard]] std::string text() const;
  // All that it names, and its sources.
  [[nodiscard]] Files paths() const;

  // A file's new pieces replace those from their offset on. Returns the paths that this frees.
  Files amend(const Catalog& changes);

  // Forgets what `listing` lacks, or has at another size. Returns a description of each loss.
  std::vector<std::string> forget_missing(const Files& listing);
};

// The serial number in the name of the catalog at `path`, or nothing if it is no catalog's.
std::optional<int64_t> serial_of(const std::string& path);
// 0 if it has no catalog.
int64_t highest_serial(const Files& listing);

// Nothing if it is cut short or damaged. Throws if it is of a newer format.
std::optional<Catalog> parse_catalog(const std::string& text);

// The catalog that holds in each folder of `listing` that has any, which is nothing if none is
// whole. They pass through `scratch`.
std::map<std::string, std::optional<Catalog>> fetch_catalogs(Destination& destination,
                                                             const std::string& folder,
                                                             const Files& listing,
                                                             const std::filesystem::path& scratch);

// As in step-00000120.
std::string numbered(const std::string& stem, int64_t number);

}  // namespace dshost::ckpt
