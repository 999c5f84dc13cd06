// Holds one split's files to the same bytes on all ranks and in all parts of a run.
//
// Small data is hashed at every start. Large data is hashed once, in the background, and is read
// again only when the file system says that it may have changed, or that it is another copy.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "core/data/background_hash.hpp"
#include "core/run/ranks.hpp"

namespace dshost {

// All but `files` and `looks_modified` are collective.
class DataIdentity {
 public:
  static constexpr uint64_t kMostSmallBytes = uint64_t{256} << 20;

  // `name` is for messages, such as "training data".
  DataIdentity(std::string name, const Ranks& ranks) : name_(std::move(name)), ranks_(ranks) {}

  [[nodiscard]] FileSet& files() { return files_; }

  // Once the files are added. Refuses ranks whose files differ in size, or for small data at all.
  // Returns the size and, for small data, the hash. It is empty if there are no files.
  std::string describe();

  // After `describe`. Compares large data between ranks, and with the `record` of a checkpoint,
  // which may be null. Returns how it differs from that, if it does.
  std::string go_on_from(const nlohmann::json& record);

  // Cheap, and only on the ranks that watch a copy.
  [[nodiscard]] bool looks_modified() const { return is_reader_ && files_.stamp() != stamp_; }

  // Throws if the bytes are no longer those that the run began with.
  void check();

  // For a checkpoint, after `check`. It is null for small data, of which `describe` says all.
  [[nodiscard]] nlohmann::json record() const;

 private:
  [[nodiscard]] bool is_small() const { return files_.size() <= kMostSmallBytes; }
  void read_up_to(uint64_t bytes, PrefixHash& prefix, bool takes_part) const;
  void refuse_unequal(const std::string& mine) const;
  void hash_the_rest();

  std::string name_;
  Ranks ranks_;
  FileSet files_;

  bool has_files_ = false;   // on any rank
  bool has_copies_ = false;  // the ranks read more than one
  bool is_reader_ = false;   // this rank is the first that reads its copy, and answers for it
  FileStamp stamp_;          // under which `known_` holds
  PrefixHash known_;
  std::optional<BackgroundHash> background_;
};

}  // namespace dshost
