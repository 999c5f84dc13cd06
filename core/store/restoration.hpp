// Puts a copy of a run back into its directory, all or none, whenever the process is killed.
#pragma once

#include <filesystem>
#include <functional>

#include "core/store/checkpoint_store.hpp"

namespace dshost::store {

class Restoration {
 public:
  explicit Restoration(std::filesystem::path run_dir);

  // Has `fill` write into a hidden folder, whose entries then move into the run directory. What is
  // in their way moves to set-aside/, with a warning. With DSH_MEND_FILE among them, folders other
  // than checkpoints are merged.
  void restore(const std::function<void(const std::filesystem::path&)>& fill,
               const Warn& warn) const;

  // Finishes or undoes what a killed process left.
  void recover(const Warn& warn) const;

 private:
  void move_in(const std::filesystem::path& folder, bool mends, std::string& displaced) const;

  std::filesystem::path run_dir_;
  std::filesystem::path partial_;
  std::filesystem::path whole_;
};

}  // namespace dshost::store
