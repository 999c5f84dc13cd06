#include "restore.hpp"

#include <dshost/replica.h>

#include <algorithm>
#include <dshost/sdk/host.hpp>
#include <nlohmann/json.hpp>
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
  return !catalog.checkpoints.empty() || catalog.files.contains(kSummary);
}

// A run that was restored to another place has two folders, of which the newer may still be empty.
std::string newest(const Catalogs& chosen, const Catalogs& all) {
  const auto written = [](const auto& entry) { return entry.second.written_ms; };
  const std::string id = std::ranges::max_element(chosen, {}, written)->second.run.run_id;
  const Catalogs same = only(all, [&](const Catalog& each) { return each.run.run_id == id; });
  const Catalogs own = only(same, [&](const Catalog& each) {
    return has_progress(each) && chosen.contains(each.run.folder());
  });
  const Catalogs any = only(same, has_progress);
  const Catalogs& pool = !own.empty() ? own : !any.empty() ? any : same;
  return std::ranges::max_element(pool, {}, written)->first;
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

// Under whatever name, as a default run directory is named for the time.
std::optional<std::string> identify_elsewhere(const Identity& run, const Catalogs& catalogs) {
  std::set<std::string> alive;
  for (const auto& [folder, catalog] : catalogs) {
    alive.insert(read_text(fs::path(catalog.run.directory) / DSH_RUN_ID_FILE));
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
    ask_user("the mirror holds runs with these settings, and this may be one", run, lost);
  return newest(lost, catalogs);
}

void download(Destination& destination, const std::string& folder, const Files& files,
              const fs::path& inbox) {
  destination.download(folder, inbox, files);
  for (const auto& [path, size] : files) {
    std::error_code gone;
    if (!is_media(path) && fs::file_size(inbox / path, gone) != size) {
      throw std::runtime_error(folder + "/" + path + " did not arrive whole");
    }
  }
}

void unpack(const Catalog& catalog, const Files& media, const fs::path& inbox,
            const fs::path& target) {
  const auto move = [&](const std::string& from, const fs::path& to) {
    fs::create_directories((target / to).parent_path());
    fs::rename(inbox / from, target / to);
  };
  for (const auto& [step, checkpoint] : catalog.checkpoints) {
    move(checkpoint.folder, "checkpoints/" + numbered("step", step));
  }
  if (catalog.best) {
    fs::create_directory_symlink(numbered("step", *catalog.best), target / "checkpoints" / "best");
  }
  for (const auto& [name, file] : catalog.files) move(file.path, name);
  for (const auto& [path, size] : media) {
    if (fs::exists(inbox / path)) move(path, path);
  }
  mark_as_restored(target, catalog.run);
}

}  // namespace

std::optional<std::string> identify(const Identity& run, const Catalogs& catalogs) {
  const Catalogs by_id =
      only(catalogs, [&](const Catalog& each) { return each.run.run_id == run.run_id; });
  if (by_id.contains(run.folder())) return newest({*by_id.find(run.folder())}, catalogs);
  if (!by_id.empty()) return newest(by_id, catalogs);

  // Containers give different runs the same path, so the settings must agree too.
  const Catalogs here =
      only(catalogs, [&](const Catalog& each) { return each.run.directory == run.directory; });
  const Catalogs alike =
      only(here, [&](const Catalog& each) { return changed_settings(each.run, run).empty(); });
  if (!alike.empty()) return newest(alike, catalogs);
  if (const Catalogs others = only(here, has_progress); !others.empty()) {
    ask_user("the mirror holds a run from this directory, but with other settings", run, others);
  }
  return identify_elsewhere(run, catalogs);
}

std::optional<Found> find_run(Destination& destination, const Identity& run,
                              const std::optional<std::string>& named, const fs::path& scratch,
                              const Warn& warn) {
  Catalogs catalogs;
  for (auto& [folder, catalog] :
       fetch_catalogs(destination, "", destination.list("", 2), scratch)) {
    if (catalog) {
      catalogs[folder] = std::move(*catalog);
    } else {
      warn("passing over " + folder + " in the mirror: it has no whole catalog");
    }
  }
  if (named && !catalogs.contains(*named)) {
    ask_user("--ckpt.mirror-run: the mirror has no '" + *named + "', and these " +
                 std::to_string(catalogs.size()) + " runs",
             run, catalogs);
  }
  const auto folder = named ? named : identify(run, catalogs);
  if (!folder) return std::nullopt;
  const Catalog& catalog = catalogs.at(*folder);
  if (catalog.run.run_id == run.run_id && !has_progress(catalog)) return std::nullopt;
  return Found{*folder, catalog};
}

std::optional<Found> find_continuation(Destination& destination, const Identity& run,
                                       const fs::path& scratch) {
  const std::string folder = run.folder();
  const auto catalog =
      fetch_catalogs(destination, folder, destination.list(folder, 1), scratch)[""];
  if (!catalog || !catalog->has_overtaken(run, newest_step(find_checkpoints(run.directory)))) {
    return std::nullopt;
  }
  return Found{folder, *catalog};
}

void fetch_run(Destination& destination, Found found, const fs::path& target,
               const fs::path& scratch, const Warn& warn) {
  auto& [folder, catalog] = found;
  Files media = destination.list(folder, Destination::kAnyDepth);
  const auto records = catalog.files;
  const std::vector<std::string> lost = catalog.forget_missing(media);
  if (!lost.empty() && catalog.checkpoints.empty()) {
    throw std::runtime_error("every checkpoint in " + folder + " has lost files");
  }
  for (const std::string& name : lost) warn("passing over " + name + ", which has lost files");
  for (const auto& [name, file] : records) {
    if (!catalog.files.contains(name)) warn("the mirror has lost the run's " + name);
  }

  std::erase_if(media, [](const auto& file) { return !is_media(file.first); });
  Files files = catalog.paths();
  files.erase(catalog.file_name());
  files.insert(media.begin(), media.end());
  download(destination, folder, files, scratch / "inbox");
  unpack(catalog, media, scratch / "inbox", target);
}

}  // namespace dshost::ckpt
