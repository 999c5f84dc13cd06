// The record of what one run's folder in a mirror holds. A file counts only once a catalog names
// it. Each catalog is a new file, written after all that it names, and the newest whole one holds.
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
  std::string directory;
  std::string host;
  std::string settings;  // those that alter the result, as JSON
  // A job that moves between nodes with disks of their own leaves a directory at the same path on
  // each. This tells them apart.
  std::string writer;
  std::string predecessor;  // the writer whose copy this directory was restored from

  // Its folder in the mirror. A copied run directory has the same id, and must not share it.
  [[nodiscard]] std::string folder() const;
};

struct CheckpointCopy {
  std::string folder;    // relative to the run's
  std::string checksum;  // of its manifest: a step can be saved twice
  bool resumable = true;
  Files files;

  bool operator==(const CheckpointCopy&) const = default;
  // Relative to the run's folder.
  [[nodiscard]] Files paths() const;
};

struct FileCopy {
  std::string path;
  uint64_t size = 0;

  bool operator==(const FileCopy&) const = default;
};

struct Catalog {
  int64_t serial = 0;
  Identity run;
  int64_t written_ms = 0;
  std::map<int64_t, CheckpointCopy> checkpoints;  // by step
  std::optional<int64_t> best;
  std::map<std::string, FileCopy> files;  // by their path in the run directory

  [[nodiscard]] std::string file_name() const;
  [[nodiscard]] std::string text() const;
  // All that it names, itself included.
  [[nodiscard]] Files paths() const;

  // Whether the run has gone on in another directory than `here`, beyond `step`.
  [[nodiscard]] bool has_overtaken(const Identity& here, int64_t step) const;

  // Forgets what `listing` lacks, or has at another size. Returns the checkpoints' folders.
  std::vector<std::string> forget_missing(const Files& listing);
};

// The serial number in a catalog's file name, or nothing if it is no such name.
std::optional<int64_t> serial_of(const std::string& file_name);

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
