// How a check ends. One that passes returns what it saw; the others throw.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace dshost::host::check {

class Failed : public std::runtime_error {
 public:
  Failed(const std::string& cause, std::string fix)
      : std::runtime_error(cause), fix_(std::move(fix)) {}
  const std::string& fix() const { return fix_; }

 private:
  std::string fix_;
};

class Skipped : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A signal asked `dshost check` itself to stop.
class Interrupted : public std::exception {};

}  // namespace dshost::host::check
