#include "host/status/checkpoint_list.hpp"

#include <dshost/run.h>

#include <dshost/sdk/checkpoint_link.hpp>

#include "core/store/checkpoint_manifest.hpp"
#include "core/store/layout.hpp"

namespace dshost::host::status {
namespace {

namespace fs = std::filesystem;

void read_manifest(ListedCheckpoint& checkpoint) {
  const InputFile file(checkpoint.path / kCheckpointManifestFile);
  checkpoint.saved_at = file.changed_at();
  store::Manifest manifest;
  try {
    manifest = store::parse_manifest(file.read(0, store::kMaxManifestBytes + 1));
  } catch (const std::exception& error) {
    checkpoint.fault = std::string(kCheckpointManifestFile) + ": " + error.what();
    return;
  }
  for (const store::FileReceipt& receipt : manifest.files) {
    checkpoint.bytes += receipt.size;
    std::error_code absent;
    if (fs::file_size(checkpoint.path / receipt.name, absent) == receipt.size) continue;
    checkpoint.fault = receipt.name + (absent ? " is missing" : " has the wrong size");
  }
  checkpoint.can_resume =
      checkpoint.fault.empty() && (manifest.info.reasons & DSH_REQUEST_WEIGHTS_ONLY) == 0;
  checkpoint.metrics = metrics_in(manifest.info.metrics);
  checkpoint.conditions = member(manifest.info.loop, "conditions");
}

}  // namespace

std::vector<ListedCheckpoint> list_checkpoints(const fs::path& run, size_t newest_few) {
  const fs::path folder = run / kCheckpointsFolder;
  std::map<int64_t, fs::path> steps;
  try {
    steps = store::find_steps(folder);
  } catch (const std::system_error&) {
    return {};
  }
  while (steps.size() > newest_few) steps.erase(steps.begin());
  const std::optional<std::string> best = read_checkpoint_link(folder / kBestLink);

  std::vector<ListedCheckpoint> list;
  for (const auto& [step, path] : steps) {
    ListedCheckpoint checkpoint{.path = path, .step = step};
    checkpoint.is_best = best == store::step_name(step);
    read_manifest(checkpoint);
    std::error_code deleted;  // by a live run, since the folder was listed
    if (checkpoint.fault.empty() || fs::exists(path, deleted))
      list.push_back(std::move(checkpoint));
  }
  return list;
}

}  // namespace dshost::host::status
