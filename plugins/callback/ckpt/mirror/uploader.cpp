#include "uploader.hpp"

#include <algorithm>
#include <bit>
#include <fstream>
#include <utility>

#include "checksum.hpp"
#include "local_run.hpp"

namespace dshost::ckpt {
namespace {

namespace fs = std::filesystem;

// Up to this size a record is compared in every round, even if its size has not changed.
constexpr uint64_t kSmall = 16 << 10;

// Moves the files whose path satisfies `chosen` out of `files`.
Files take(Files& files, const std::function<bool(const std::string&)>& chosen) {
  Files taken;
  for (const auto& file : files) {
    if (chosen(file.first)) taken.insert(file);
  }
  std::erase_if(files, [&](const auto& file) { return taken.contains(file.first); });
  return taken;
}

bool is_manifest(const std::string& path) {
  return fs::path(path).filename() == kCheckpointManifestFile;
}

// The folder may hold the user's own files too.
bool is_ours(const std::string& path) {
  return is_checkpoint_path(path) || path.starts_with("records-") || path == kPlaceholder ||
         (serial_of(path) && path.find('/') == std::string::npos);
}

// A log of JSON lines may have rows with steps, as a history does.
bool may_have_rows(const DeclaredFiles& declared, const std::string& name) {
  return declared.is_history(name) || name.ends_with(".jsonl");
}

std::string piece_path(const Catalog& changes, const std::string& name) {
  return numbered("records", changes.serial) + "/" + name;
}

bool holds_text(const Catalog& catalog, const std::string& name, const std::string& text) {
  const auto held = catalog.files.find(name);
  return held != catalog.files.end() && held->second.begin()->second.checksum == checksum_of(text);
}

}  // namespace

Uploader::Uploader(Identity run, fs::path run_dir, fs::path scratch, DeclaredFiles declared)
    : run_(std::move(run)),
      run_dir_(std::move(run_dir)),
      scratch_(std::move(scratch)),
      declared_(std::move(declared)) {}

bool Uploader::run_round(Destination& destination, const Orders& orders) {
  fs::remove_all(outbox_);
  doomed_.insert(orders.removed.begin(), orders.removed.end());
  needs_whole_catalog_ |= orders.has_ended;
  const bool is_due = std::has_single_bit(++rounds_) || orders.has_ended;
  const bool surveys = std::exchange(needs_survey_, true) || is_due || !is_untouched(destination);
  if (surveys) survey(destination, orders);
  for (const int64_t step : orders.removed) look_again_at(step);
  for (const int64_t step : orders.saved) look_again_at(step);

  Parcel parcel{.changes = {.serial = last_serial_ + 1}};
  for (const int64_t step : choose(orders)) {
    if (!pin(step, parcel)) look_again_at(step);
  }
  // After the checkpoints, so that the history reaches at least as far as they do.
  pin_records(destination, surveys, parcel);
  apply_retention(orders, parcel.changes);
  publish(destination, std::move(parcel));
  fs::remove_all(outbox_);
  copy_collected(destination);
  sweep(destination);
  if (surveys) destination.tidy(folder_);
  needs_survey_ = false;
  return missing_.empty();
}

// The mirror is asked every time: it may have been emptied, or unmounted, or taken over.
bool Uploader::is_untouched(Destination& destination) const {
  const std::string next = Catalog{.serial = catalog_.serial + 1}.file_name();
  const Files found = destination.find(folder_, {{catalog_.file_name(), 0}, {next, 0}});
  return found.contains(catalog_.file_name()) && !found.contains(next);
}

void Uploader::survey(Destination& destination, const Orders& orders) {
  const Files listing = list_for_certain(destination, folder_, Destination::kAnyDepth, scratch_);
  if (!has_published_) {
    const Files top = list_for_certain(destination, "", 2, scratch_);
    last_serial_ = highest_serial(top);
    if (top.contains(kPlaceholder)) placeholder_ = {*top.find(kPlaceholder)};
  }
  read_catalog(destination, listing);
  local_ = find_checkpoints(run_dir_);
  set_aside_abandoned(orders);
  refuse_if_overtaken(orders);
  catalog_.run = run_;
  judge_checkpoints(orders);

  const Files named = catalog_.paths();
  litter_ = listing;
  std::erase_if(litter_, [&](const auto& file) {
    return named.contains(file.first) || !is_ours(file.first) ||
           declared_.is_in_a_collection(file.first);
  });
  for (const auto& [name, size] : find_collected(run_dir_, declared_)) {
    const auto held = listing.find(name);
    if (held == listing.end() || held->second != size) missing_collected_.insert(name);
  }
}

void Uploader::read_catalog(Destination& destination, const Files& listing) {
  const int64_t expected = catalog_.serial;
  const auto found = fetch_catalogs(destination, folder_, listing, scratch_)[""];
  catalog_ = found.value_or(Catalog{});
  if (!found && highest_serial(listing) > 0) {
    // Nothing says any longer which of these the run directory has.
    catalog_.set_aside = listing;
    take(catalog_.set_aside,
         [](const std::string& path) { return !is_ours(path) || serial_of(path); });
  }
  const bool has_lost = !catalog_.forget_missing(listing).empty();
  needs_whole_catalog_ |= !found || has_lost || catalog_.serial != expected;
  last_serial_ = std::max(last_serial_, highest_serial(listing));
  learn_checksums({destination, folder_, scratch_}, catalog_);
}

// They are deleted only if the run directory has set aside its own copy.
void Uploader::set_aside_abandoned(const Orders& orders) {
  const int64_t rewind = run_.rewind_unknown_to(catalog_.run).value_or(INT64_MAX);
  const auto is_abandoned = [&](const auto& entry) {
    const auto& [step, checkpoint] = entry;
    const bool is_local = local_.contains(step) && local_.at(step).checksum == checkpoint.checksum;
    const bool is_rejected = !has_published_ && orders.rejected.contains(step);
    if (is_local || (step <= rewind && !is_rejected)) return false;
    if (!find_set_aside(run_dir_, checkpoint)) catalog_.set_aside.merge(checkpoint.paths());
    return true;
  };
  needs_whole_catalog_ |= std::erase_if(catalog_.checkpoints, is_abandoned) > 0;
}

// The start has looked, but a disk may have been mounted since, or a second process started.
void Uploader::refuse_if_overtaken(const Orders& orders) const {
  const Identity& theirs = catalog_.run;
  const bool is_taken_over =
      has_published_ && !theirs.writer.empty() && theirs.writer != run_.writer;
  if (is_taken_over || theirs.supersedes(run_)) {
    throw std::runtime_error("this run has gone on elsewhere, on " + theirs.host +
                             ", so its copy in the mirror is left as it is");
  }
  if (resume_point() > std::max(orders.committed, newest_resumable(local_))) {
    throw std::runtime_error("it holds step " + std::to_string(resume_point()) +
                             " of this run, and is left as it is until the run has come that far");
  }
}

// The rules decide, not the run directory: a checkpoint that was lost there is what a mirror is
// for.
void Uploader::judge_checkpoints(const Orders& orders) {
  for (const int64_t step : orders.spared) {
    if (local_.contains(step) || !catalog_.checkpoints.contains(step)) continue;
    needs_whole_catalog_ |= !std::exchange(catalog_.checkpoints.at(step).is_spared, true);
  }
  missing_.clear();
  Checkpoints both = catalog_.checkpoints;
  for (const auto& [step, checkpoint] : local_) {
    const auto [held, is_new] = both.emplace(step, checkpoint);
    if (is_new || held->second.checksum != checkpoint.checksum) missing_.insert(step);
  }
  std::vector<Stored> stored;
  for (const auto& [step, checkpoint] : both) stored.push_back({step, checkpoint.resumable});
  // The rules name only the latest recovery saves, and a mirror that lags holds an earlier one.
  Retention rules = orders.rules;
  recovery_.insert(rules.recovery.begin(), rules.recovery.end());
  std::erase_if(recovery_, [&](int64_t step) { return !both.contains(step); });
  rules.recovery.assign(recovery_.begin(), recovery_.end());
  for (const int64_t step : judge(rules, stored, orders.committed).remove) doomed_.insert(step);
}

void Uploader::look_again_at(int64_t step) {
  local_.erase(step);
  missing_.erase(step);
  const auto checkpoint = find_checkpoint(run_dir_, step);
  if (!checkpoint) return;
  local_[step] = *checkpoint;
  const auto held = catalog_.checkpoints.find(step);
  if (held == catalog_.checkpoints.end() || held->second.checksum != checkpoint->checksum)
    missing_.insert(step);
}

// What a resume needs goes first, and together. The others go one to a round, and on a slow link
// only those that have outlasted a round, since most are soon deleted.
std::set<int64_t> Uploader::choose(const Orders& orders) {
  if (missing_.empty()) return {};
  std::set<int64_t> chosen(orders.rules.best.steps.begin(), orders.rules.best.steps.end());
  chosen.insert(
      {newest_resumable(local_), local_.rbegin()->first, find_best(run_dir_).value_or(-1)});
  std::erase_if(chosen, [&](int64_t step) { return !missing_.contains(step); });

  const auto other =
      std::ranges::find_if(missing_, [&](int64_t step) { return !chosen.contains(step); });
  if (other == missing_.end()) return chosen;
  const bool has_waited = std::exchange(waiting_longest_, *other) == *other;
  if (chosen.empty() || (has_waited && !fs::exists(run_dir_ / kSummaryFile))) chosen.insert(*other);
  return chosen;
}

bool Uploader::pin(int64_t step, Parcel& parcel) const {
  CheckpointCopy copy = local_.at(step);
  // An earlier save of this step may be the mirror's only checkpoint.
  const std::string manifest = copy.folder + "/" + kCheckpointManifestFile;
  const auto held = catalog_.checkpoints.find(step);
  if ((held != catalog_.checkpoints.end() && held->second.folder == copy.folder) ||
      catalog_.set_aside.contains(manifest) || litter_.contains(manifest)) {
    copy.folder += "." + std::to_string(parcel.changes.serial);
  }
  if (!pin_checkpoint(run_dir_, local_.at(step), outbox_ / copy.folder)) return false;
  parcel.files.merge(copy.paths());
  parcel.changes.checkpoints[step] = std::move(copy);
  return true;
}

// A record that the run directory has lost stays as it was.
void Uploader::pin_records(Destination& destination, bool surveys, Parcel& parcel) {
  // A finished run's records are sent in one piece each, for people to read.
  const bool sends_all = !holds_text(catalog_, kSummaryFile, read_text(run_dir_ / kSummaryFile)) &&
                         finished_step(run_dir_);
  for (const auto& [name, size] : find_records(run_dir_, declared_)) {
    const auto held = catalog_.files.find(name);
    const bool is_idle =
        held != catalog_.files.end() && end_of(held->second) == size && size > kSmall;
    if (surveys || sends_all || !is_idle)
      pin_record(destination, name, surveys || sends_all, sends_all, parcel);
  }
  pin_results(parcel);
}

void Uploader::pin_record(Destination& destination, const std::string& name, bool checks_all,
                          bool sends_all, Parcel& parcel) {
  std::ifstream file(run_dir_ / name, std::ios::binary | std::ios::ate);
  if (!file) return;
  const auto size = static_cast<uint64_t>(file.tellg());
  uint64_t offset = 0;
  bool joins = false;
  if (const auto held = catalog_.files.find(name); held != catalog_.files.end()) {
    const Pieces& pieces = held->second;
    const bool only_grew = !checks_all && !first_difference(file, pieces, pieces.rbegin()->first);
    const auto differs = only_grew ? std::nullopt : first_difference(file, pieces);
    offset = only_grew ? end_of(pieces) : std::min(unbroken_length(pieces), differs.value_or(size));
    if (!differs && offset == size && !sends_all) return;
    if (differs && may_have_rows(declared_, name) &&
        has_lost_rows({destination, folder_, scratch_}, file, *pieces.find(*differs),
                      resume_point())) {
      catalog_.files[name + numbered(".before", parcel.changes.serial)] = pieces;
      catalog_.files.erase(name);
      needs_whole_catalog_ = true;
      return pin_record(destination, name, checks_all, sends_all, parcel);
    }
    missing_collected_.merge(find_indexed(run_dir_, declared_, name, offset));
    const auto from = differs ? std::nullopt : offset_to_join_from(pieces);
    joins = from.has_value();
    offset = sends_all ? 0 : std::min(offset, from.value_or(offset));
  } else {
    missing_collected_.merge(find_indexed(run_dir_, declared_, name, 0));
  }
  auto piece = offset <= size ? cut_piece(file, offset, size - offset, outbox_,
                                          piece_path(parcel.changes, name))
                              : std::nullopt;
  if (!piece) return;  // it is being cut, and the next round will see that
  piece->is_joined = joins;
  parcel.files[piece->path] = piece->size;
  parcel.changes.files[name] = {{offset, std::move(*piece)}};
}

// Final weights stay while their summary does. A run that is being extended has no summary, and
// final weights that are out of date.
void Uploader::pin_results(Parcel& parcel) const {
  const std::string summary = read_text(run_dir_ / kSummaryFile);
  const bool is_held = holds_text(catalog_, kSummaryFile, summary);
  for (const char* name : {kSummaryFile, kModelFile}) {
    if (catalog_.files.contains(name)) {
      if (is_held) continue;
      parcel.changes.dropped_files.emplace_back(name);
    }
    if (summary.empty() || !fs::exists(run_dir_ / name)) continue;
    const std::string path = piece_path(parcel.changes, name);
    link_or_copy(run_dir_ / name, outbox_ / path);
    std::ifstream file(outbox_ / path, std::ios::binary);
    const uint64_t size = parcel.files[path] = fs::file_size(outbox_ / path);
    parcel.changes.files[name] = {{0, {path, size, checksum_of(file, 0, size)}}};
  }
}

// The newest checkpoint, and the newest that can resume, wait until the mirror has a later one.
void Uploader::apply_retention(const Orders& orders, Catalog& changes) {
  const int64_t resumable = std::max(resume_point(), newest_resumable(changes.checkpoints));
  std::erase_if(doomed_, [&](int64_t step) {
    const auto held = catalog_.checkpoints.find(step);
    if (held == catalog_.checkpoints.end() || held->second.is_spared || local_.contains(step))
      return true;
    const bool is_last =
        held == std::prev(catalog_.checkpoints.end()) && changes.checkpoints.empty();
    if (step == resumable || is_last) return false;
    changes.dropped_steps.push_back(step);
    return true;
  });

  std::vector<int64_t> candidates = orders.rules.best.steps;
  candidates.insert(candidates.end(),
                    {find_best(run_dir_).value_or(-1), catalog_.best.value_or(-1)});
  const auto best = std::ranges::find_if(candidates, [&](int64_t step) {
    return changes.checkpoints.contains(step) ||
           (catalog_.checkpoints.contains(step) &&
            std::ranges::count(changes.dropped_steps, step) == 0);
  });
  if (best != candidates.end()) changes.best = *best;
}

// A whole catalog is written again once the amendments have outgrown it, which keeps the cost of
// writing and of reading in proportion to the run.
void Uploader::publish(Destination& destination, Parcel parcel) {
  auto& [changes, files] = parcel;
  if (!needs_whole_catalog_ && files.empty() && changes.dropped_steps.empty() &&
      changes.dropped_files.empty() && changes.best == catalog_.best) {
    return;
  }
  for (const auto& [path, size] : files) litter_.erase(path);
  // So that a person who looks at the mirror finds no manifest in a half-copied checkpoint either.
  const Files manifests = take(files, is_manifest);
  destination.upload(outbox_, folder_, files);
  destination.upload(outbox_, folder_, manifests);

  litter_.merge(catalog_.amend(changes));
  changes.base = base_;
  std::string text = changes.text();
  room_for_amendments_ -= std::ssize(text);
  if (needs_whole_catalog_ || room_for_amendments_ < 0) {
    text = catalog_.text();
    base_ = catalog_.serial;
    room_for_amendments_ = std::ssize(text);
    litter_.merge(std::exchange(catalog_.sources, {}));
  }
  const std::string name = catalog_.file_name();
  catalog_.sources[name] = text.size();
  write_text(outbox_ / name, text);
  last_serial_ = catalog_.serial;
  needs_whole_catalog_ = true;  // if the answer is lost, nobody knows which one holds
  destination.upload(outbox_, folder_, {{name, text.size()}});
  needs_whole_catalog_ = false;
  has_published_ = true;
  for (const auto& [step, checkpoint] : changes.checkpoints) missing_.erase(step);
}

void Uploader::copy_collected(Destination& destination) {
  Files files;
  for (const std::string& name : missing_collected_) {
    std::error_code gone;
    if (const uint64_t size = fs::file_size(run_dir_ / name, gone); !gone) files[name] = size;
  }
  destination.upload(run_dir_, folder_, files);
  missing_collected_.clear();
}

// Older catalogs go before what they name, and manifests before the rest of their checkpoints.
void Uploader::sweep(Destination& destination) {
  destination.remove(folder_, take(litter_, [](const std::string& path) {
                       return serial_of(path) || is_manifest(path);
                     }));
  destination.remove(folder_, std::exchange(litter_, {}));
  destination.remove("", std::exchange(placeholder_, {}));
}

}  // namespace dshost::ckpt
