#include "search.hpp"

#include <algorithm>
#include <dshost/sdk/host.hpp>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "local_run.hpp"

namespace dshost::ckpt {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// A setting that only one side has came with a later release, or with a plugin that differs itself.
std::string changed_settings(const Identity& before, const Identity& now) {
  const json old = json::parse(before.settings, nullptr, /*allow_exceptions=*/false);
  const json current = json::parse(now.settings);
  std::string names;
  for (const auto& [name, value] : current.items()) {
    if (old.contains(name) && old[name] != value) names += (names.empty() ? "" : ", ") + name;
  }
  return names;
}

Catalogs only(Catalogs catalogs, const std::function<bool(const Catalog&)>& wanted) {
  std::erase_if(catalogs, [&](const auto& entry) { return !wanted(entry.second); });
  return catalogs;
}

bool has_progress(const Catalog& catalog) {
  return !catalog.checkpoints.empty() || catalog.files.contains(kSummaryFile);
}

[[noreturn]] void ask_user(const std::string& doubt, const Identity& run, const Catalogs& among) {
  std::string message = doubt + ":";
  for (const auto& [folder, catalog] : among) {
    message += "\n  " + folder + ": " + catalog.run.directory + " on " + catalog.run.host;
    if (!catalog.checkpoints.empty()) {
      message += ", at step " + std::to_string(catalog.checkpoints.rbegin()->first);
    }
    const std::string changes = changed_settings(catalog.run, run);
    if (!changes.empty()) message += ", with another " + changes;
  }
  throw UsageError(message + "\nPass --ckpt.mirror-run NAME to go on with one, " +
                   "or --resume never to start a new run beside it.");
}

// Format 1 numbered each folder's catalogs by themselves, so it cannot tell which run came last.
std::pair<int, int64_t> recency(const Catalogs::value_type& entry) {
  const Catalog& catalog = entry.second;
  return {catalog.format, catalog.format == 1 ? 0 : catalog.serial};
}

// A run that was restored to another place has two folders, of which the newer may still be empty.
std::string newest(const Identity& run, const Catalogs& chosen, const Catalogs& all) {
  const auto& latest = *std::ranges::max_element(chosen, {}, recency);
  const std::string& id = latest.second.run.run_id;
  if (std::ranges::any_of(chosen, [&](const auto& other) {
        return other.second.run.run_id != id && recency(other) == recency(latest);
      })) {
    ask_user("the mirror holds several runs that match this one", run, chosen);
  }
  const Catalogs same = only(all, [&](const Catalog& each) { return each.run.run_id == id; });
  const Catalogs own = only(same, [&](const Catalog& each) {
    return has_progress(each) && chosen.contains(each.run.folder());
  });
  const Catalogs any = only(same, has_progress);
  const Catalogs& pool = !own.empty() ? own : !any.empty() ? any : same;
  return std::ranges::max_element(pool, {},
                                  [](const auto& entry) {
                                    return std::pair(recency(entry),
                                                     newest_resumable(entry.second.checkpoints));
                                  })
      ->first;
}

// Under whatever name, as a default run directory is named for the time.
std::optional<std::string> identify_elsewhere(const Identity& run, const Catalogs& catalogs) {
  std::set<std::string> alive;
  for (const auto& [folder, catalog] : catalogs) {
    alive.insert(read_text(fs::path(catalog.run.directory) / kRunIdFile));
  }
  const Catalogs lost = only(catalogs, [&](const Catalog& each) {
    return has_progress(each) && !alive.contains(each.run.run_id) &&
           changed_settings(each.run, run).empty();
  });
  if (lost.empty()) return std::nullopt;
  const std::string& id = lost.begin()->second.run.run_id;
  const bool is_certain = std::ranges::all_of(lost, [&](const auto& entry) {
    return entry.second.run.run_id == id && entry.second.run.host == run.host;
  });
  if (!is_certain)
    ask_user("the mirror holds runs with these settings, and this job may be a restart of one", run,
             lost);
  return newest(run, lost, catalogs);
}

// All that tells whose a folder without a readable catalog is, is its name.
bool may_own(const Identity& run, const std::string& folder) {
  const auto label = [](const std::string& name) { return name.substr(0, name.rfind('-')); };
  return run.run_id.empty() ? label(folder) == label(run.folder()) : folder == run.folder();
}

void refuse_if_it_has_checkpoints(Destination& destination, const std::string& folder,
                                  const Seeker& seeker) {
  const std::string held =
      checkpoint_folder(seeker.step.value_or(-1)) + "/" + kCheckpointManifestFile;
  const Files listing = destination.list(folder, 3);
  for (const auto& [path, size] : std::views::reverse(listing)) {
    if (fs::path(path).filename() != kCheckpointManifestFile || (seeker.step && path <= held))
      continue;
    throw LostCopyError("the catalog of " + folder +
                        " there is damaged. Go on from a copy of its " +
                        fs::path(path).parent_path().string() + " with --resume PATH");
  }
}

std::optional<Found> choose_among_all(Destination& destination, const Seeker& seeker,
                                      const Files& top, const fs::path& scratch) {
  Catalogs catalogs;
  for (auto& [folder, catalog] : fetch_catalogs(destination, "", top, scratch)) {
    // Checkpoints, even damaged ones, say which run this is.
    if (catalog &&
        (seeker.named || !seeker.has_checkpoints || catalog->run.run_id == seeker.run.run_id)) {
      catalogs[folder] = std::move(*catalog);
    } else if (!catalog && !seeker.named && may_own(seeker.run, folder)) {
      refuse_if_it_has_checkpoints(destination, folder, seeker);
    }
  }
  if (seeker.named && !catalogs.contains(*seeker.named)) {
    ask_user("--ckpt.mirror-run: the mirror has no '" + *seeker.named + "'; it has these " +
                 std::to_string(catalogs.size()) + " runs",
             seeker.run, catalogs);
  }
  const auto folder = seeker.named ? seeker.named : identify(seeker.run, catalogs);
  if (!folder) return std::nullopt;
  return Found{*folder, catalogs.at(*folder)};
}

// Every start leaves a catalog or a placeholder, so a restarted job that finds neither is most
// likely looking at a disk that is not mounted.
void refuse_if_it_should_be_there(const Seeker& seeker, const Files& top) {
  if (seeker.held_step > (seeker.is_restart ? -1 : seeker.step.value_or(-1))) {
    throw LostCopyError(
        "it had received step " + std::to_string(seeker.held_step) +
        " of this run, and now has nothing of it. If its disk is not mounted, mount it");
  }
  const bool has_been_used = highest_serial(top) > 0 || top.contains(kPlaceholder);
  if (seeker.is_restart && seeker.run.run_id.empty() && !has_been_used) {
    throw LostCopyError(
        "it is empty or missing, though this job has been started before. If its disk is not "
        "mounted, mount it. If the earlier starts ended before dshost ran, submit the job again as "
        "a new one");
  }
}

}  // namespace

std::optional<std::string> identify(const Identity& run, const Catalogs& catalogs) {
  const Catalogs by_id =
      only(catalogs, [&](const Catalog& each) { return each.run.run_id == run.run_id; });
  if (by_id.contains(run.folder())) return newest(run, {*by_id.find(run.folder())}, catalogs);
  if (!by_id.empty()) return newest(run, by_id, catalogs);

  // Containers give different runs the same path, so the settings must agree too.
  const Catalogs here =
      only(catalogs, [&](const Catalog& each) { return each.run.directory == run.directory; });
  const Catalogs alike =
      only(here, [&](const Catalog& each) { return changed_settings(each.run, run).empty(); });
  if (!alike.empty()) return newest(run, alike, catalogs);
  if (const Catalogs others = only(here, has_progress); !others.empty()) {
    ask_user("the mirror holds a run from this directory, but with other settings", run, others);
  }
  return identify_elsewhere(run, catalogs);
}

std::optional<Found> find_run(Destination& destination, const Seeker& seeker,
                              const fs::path& scratch) {
  const std::string own = seeker.run.folder();
  if (seeker.step) {
    auto held = fetch_catalogs(destination, own, destination.list(own, 1), scratch);
    if (held.contains("")) {
      if (held[""]) return Found{own, *held[""]};
      refuse_if_it_has_checkpoints(destination, own, seeker);
      return std::nullopt;
    }
  }
  const Files top = destination.list("", 2);
  auto found = seeker.step ? std::nullopt : choose_among_all(destination, seeker, top, scratch);
  if (found) return found;
  refuse_if_it_should_be_there(seeker, top);
  if (!top.empty() && highest_serial(top) == 0) leave_placeholder(destination, "", scratch);

  const Files certain = top.empty() ? list_for_certain(destination, "", 2, scratch) : top;
  if (std::ranges::any_of(certain, [&](const auto& file) {
        const bool was_unseen = seeker.step ? file.first.starts_with(own + "/") : top.empty();
        return was_unseen && serial_of(file.first);
      })) {
    throw std::runtime_error("it changed while it was being read");
  }
  return std::nullopt;
}

}  // namespace dshost::ckpt
