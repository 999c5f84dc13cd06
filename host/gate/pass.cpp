#include "host/gate/pass.hpp"

#include <fcntl.h>
#include <xxhash.h>

#include <fstream>
#include <random>

#include "host/base/descriptor.hpp"
#include "host/base/error.hpp"

namespace dshost::host::gate {

namespace fs = std::filesystem;

std::string Pass::make_key() {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::random_device entropy("/dev/urandom");
  std::string key(32, ' ');
  for (char& digit : key) digit = kDigits[entropy() % kDigits.size()];
  return key;
}

fs::path pass_file(const fs::path& logs, const Placement& placement) {
  // Without the host, which nodes may spell differently.
  const std::string job = placement.job_id + " " + std::to_string(placement.port);
  return logs / (".pass-" + std::to_string(XXH32(job.data(), job.size(), 0)));
}

void write_pass(const fs::path& file, const Pass& pass) {
  const std::string text =
      pass.key + " " + pass.countersign + " " + std::to_string(pass.port) + " " + pass.address;
  const fs::path draft = file.string() + ".draft";
  ::unlink(draft.c_str());
  Descriptor out(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!out || ::write(out.get(), text.data(), text.size()) != std::ssize(text) ||
      ::close(out.release()) != 0 || ::rename(draft.c_str(), file.c_str()) != 0) {
    throw_errno(("cannot write " + file.string()).c_str());
  }
}

std::optional<Pass> read_pass(const fs::path& file) {
  // NFS remembers that a file was missing until its folder is opened again.
  const Descriptor refresh(::open(file.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  std::ifstream in(file);
  Pass pass;
  if (!(in >> pass.key >> pass.countersign >> pass.port)) return std::nullopt;
  in >> pass.address;
  return pass;
}

}  // namespace dshost::host::gate
