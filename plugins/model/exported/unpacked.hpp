// A graph's files in a private temporary folder, for as long as it takes to load them.
#pragma once

#include <filesystem>

#include "description.hpp"

namespace exported {

class Unpacked {
 public:
  Unpacked(const dshost::Package& package, const Names& entries);
  Unpacked(const Unpacked&) = delete;
  Unpacked& operator=(const Unpacked&) = delete;
  ~Unpacked();

  [[nodiscard]] std::filesystem::path path_of(const std::string& entry) const;

 private:
  Unpacked();

  std::filesystem::path folder_;
};

}  // namespace exported
