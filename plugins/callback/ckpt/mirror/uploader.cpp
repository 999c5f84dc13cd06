#include "uploader.hpp"

#include <algorithm>
#include <chrono>
#include <ranges>
#include <utility>

#include "local_run.hpp"

namespace dshost::ckpt {
namespace {

namespace fs = std::filesystem;

std::optional<int64_t> newest_resumable(const std::map<int64_t, CheckpointCopy>& checkpoints) {
  std::optional<int64_t> newest;
  for (const auto& [step, checkpoint] : checkpoints) {
    if (checkpoint.resumable) newest = step;
  }
  return newest;
}

// Moves the files whose path satisfies `chosen` out of `files`.
Files take(Files& files, const std::function<bool(const std::string&)>& chosen) {
  Files taken;
  for (const auto& file : files) {
    if (chosen(file.first)) taken.insert(file);
  }
  std::erase_if(files, [&](const auto& file) { return taken.contains(file.first); });
  return taken;
}

}  // namespace

Uploader::Uploader(Identity run, fs::path scratch)
    : run_(std::move(run)), scratch_(std::move(scratch)) {}

bool Uploader::run_round(Destination& destination, const Orders& orders) {
  fs::remove_all(outbox_);
  const Files listing = destination.list(folder_, Destination::kAnyDepth);
  const Catalog before = read_catalog(destination, listing);
  const Checkpoints local = find_checkpoints(run_.directory);
  if (published_revision_ ? !before.run.writer.empty() && before.run.writer != run_.writer
                          : before.has_overtaken(run_, newest_step(local))) {
    throw std::runtime_error("this run has gone on elsewhere, on " + before.run.host +
                             ", and that copy is left as it is");
  }
  std::set<int64_t> missing;
  for (const auto& [step, checkpoint] : local) {
    const auto held = before.checkpoints.find(step);
    if (held == before.checkpoints.end() || held->second.checksum != checkpoint.checksum) {
      missing.insert(step);
    }
  }

  Catalog next = before;
  ++next.serial;
  Files pinned;
  for (const int64_t step : choose(missing, local, orders)) {
    if (!pin(next, local, step, pinned)) return false;
    missing.erase(step);
  }
  // After the checkpoints, so that the history reaches at least as far as they do.
  const bool has_news = published_revision_ != orders.revision || before.files.empty() ||
                        before.files != published_.files ||
                        newest_resumable(next.checkpoints) != newest_resumable(before.checkpoints);
  if (has_news) pin_run_records(destination, next, pinned);
  apply_retention(next, local, orders);
  if (has_news || next.checkpoints != before.checkpoints || next.best != before.best) {
    publish(destination, next, std::move(pinned));
    published_revision_ = orders.revision;
  }
  fs::remove_all(outbox_);
  sweep(destination, listing);
  copy_media(destination, listing);
  return missing.empty();
}

// The mirror is asked every time: it may have been emptied, or unmounted, or taken over.
Catalog Uploader::read_catalog(Destination& destination, const Files& listing) {
  int64_t last_serial = 0;
  for (const auto& [path, size] : listing) {
    last_serial = std::max(last_serial, serial_of(path).value_or(0));
  }
  published_ = fetch_catalogs(destination, folder_, listing, scratch_)[""].value_or(Catalog{});
  Catalog catalog = published_;
  catalog.serial = last_serial;
  catalog.forget_missing(listing);
  return catalog;
}

// What a resume needs goes first, and together. The others go one to a round, and on a slow link
// only those that have outlasted a round, since most are soon deleted.
std::set<int64_t> Uploader::choose(const std::set<int64_t>& missing, const Checkpoints& local,
                                   const Orders& orders) {
  const auto resume_point = newest_resumable(local);
  const auto best = find_best(run_.directory);
  std::set<int64_t> chosen;
  std::optional<int64_t> oldest_other;
  for (const int64_t step : missing) {
    const bool is_ranked = std::ranges::count(orders.rules.best.steps, step) > 0;
    if (step == resume_point || step == best || is_ranked || step == newest_step(local)) {
      chosen.insert(step);
    } else if (!oldest_other) {
      oldest_other = step;
    }
  }
  const bool has_waited = std::exchange(waiting_longest_, oldest_other) == oldest_other;
  const bool run_has_ended = fs::exists(fs::path(run_.directory) / kSummary);
  if (oldest_other && (chosen.empty() || (has_waited && !run_has_ended))) {
    chosen.insert(*oldest_other);
  }
  return chosen;
}

bool Uploader::pin(Catalog& next, const Checkpoints& local, int64_t step, Files& pinned) const {
  CheckpointCopy copy = local.at(step);
  // The earlier save of this step may be the mirror's only checkpoint.
  if (next.checkpoints.contains(step) && next.checkpoints.at(step).folder == copy.folder) {
    copy.folder += "." + std::to_string(next.serial);
  }
  if (!pin_checkpoint(run_.directory, local.at(step), outbox_ / copy.folder)) return false;
  pinned.merge(copy.paths());
  next.checkpoints[step] = std::move(copy);
  return true;
}

bool Uploader::holds_this_ending(Destination& destination, const Catalog& catalog) const {
  const std::string summary = read_text(fs::path(run_.directory) / kSummary);
  const auto held = catalog.files.find(kSummary);
  if (held == catalog.files.end() || held->second.size != summary.size()) return false;
  const auto& [path, size] = held->second;
  destination.download(folder_, scratch_ / "ending", {{path, size}});
  return read_text(scratch_ / "ending" / path) == summary;
}

// A record that the run directory has lost stays as it was; final weights, while their summary
// does.
void Uploader::pin_run_records(Destination& destination, Catalog& next, Files& pinned) const {
  if (!holds_this_ending(destination, next)) next.files.erase(kFinalWeights);
  next.files.erase(kSummary);
  const std::string folder = numbered("records", next.serial);
  for (const auto& [name, size] : pin_records(run_.directory, outbox_ / folder)) {
    next.files[name] = {folder + "/" + name, size};
    pinned[folder + "/" + name] = size;
  }
}

// The rules decide, not the run directory: a checkpoint that was lost there is what a mirror is
// for.
void Uploader::apply_retention(Catalog& next, const Checkpoints& local,
                               const Orders& orders) const {
  const Checkpoints all = next.checkpoints;
  Checkpoints both = all;
  both.insert(local.begin(), local.end());
  std::vector<Stored> stored;
  for (const auto& [step, checkpoint] : both) stored.push_back({step, checkpoint.resumable});
  const Verdict verdict = judge(orders.rules, stored, orders.committed);
  std::erase_if(next.checkpoints, [&](const auto& entry) {
    const int64_t step = entry.first;
    const bool is_undone = !published_revision_ && step > orders.first_step;
    return !local.contains(step) && (is_undone || std::ranges::count(verdict.remove, step) > 0);
  });

  if (const auto last_resort = newest_resumable(all); !newest_resumable(next.checkpoints)) {
    if (last_resort) next.checkpoints[*last_resort] = all.at(*last_resort);
    if (next.checkpoints.empty() && !all.empty()) next.checkpoints.insert(*all.rbegin());
  }
  if (const auto best = verdict.best ? verdict.best : find_best(run_.directory)) next.best = best;
  if (next.best && !next.checkpoints.contains(*next.best)) next.best.reset();
}

void Uploader::publish(Destination& destination, Catalog& next, Files pinned) {
  // So that a person who looks at the mirror finds no manifest in a half-copied checkpoint either.
  const Files manifests =
      take(pinned, [](const std::string& path) { return fs::path(path).filename() == kManifest; });
  destination.upload(outbox_, folder_, pinned);
  destination.upload(outbox_, folder_, manifests);

  next.run = run_;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  next.written_ms = std::chrono::floor<std::chrono::milliseconds>(now).count();
  const std::string text = next.text();
  write_text(outbox_ / next.file_name(), text);
  destination.upload(outbox_, folder_, {{next.file_name(), text.size()}});
  published_ = next;
}

// Older catalogs go before what they name, and manifests before the rest of their checkpoints.
void Uploader::sweep(Destination& destination, const Files& listing) const {
  const Files named = published_.paths();
  Files unnamed = listing;
  std::erase_if(unnamed, [&](const auto& file) { return named.contains(file.first); });
  destination.remove(folder_, take(unnamed, [](const std::string& path) {
                       return serial_of(path) || (path.starts_with("checkpoints/step-") &&
                                                  fs::path(path).filename() == kManifest);
                     }));
  destination.remove(folder_, take(unnamed, [](const std::string& path) {
                       return path.starts_with("checkpoints/step-") || path.starts_with("records-");
                     }));
}

void Uploader::copy_media(Destination& destination, const Files& listing) {
  // File times are coarser than the clock.
  const auto now = fs::file_time_type::clock::now() - std::chrono::seconds(1);
  Files changed = find_media(run_.directory);
  std::erase_if(changed, [&](const auto& file) {
    const auto held = listing.find(file.first);
    std::error_code gone;
    return held != listing.end() && held->second == file.second &&
           fs::last_write_time(fs::path(run_.directory) / file.first, gone) < media_copied_at_;
  });
  destination.upload(run_.directory, folder_, changed);
  media_copied_at_ = now;
}

}  // namespace dshost::ckpt
