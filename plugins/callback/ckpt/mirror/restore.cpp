#include "restore.hpp"

#include <dshost/replica.h>

#include <algorithm>
#include <fstream>
#include <ranges>

#include "local_run.hpp"
#include "pieces.hpp"

namespace dshost::ckpt {
namespace {

namespace fs = std::filesystem;

class Fetcher {
 public:
  Fetcher(Destination& destination, Found found, const RestoreRequest& request)
      : request_(request),
        source_{destination, std::move(found.folder), request.scratch},
        catalog_(std::move(found.catalog)) {}

  std::set<int64_t> fetch() {
    const bool is_same_run = catalog_.run.run_id == here_.run_id;
    if (const auto rewind = here_.rewind_unknown_to(catalog_.run); rewind && is_same_run) {
      catalog_.checkpoints.erase(catalog_.checkpoints.upper_bound(*rewind),
                                 catalog_.checkpoints.end());
      catalog_.files.erase(kSummaryFile);
      catalog_.files.erase(kModelFile);
      catalog_.run.rewinds = here_.rewinds;
    }
    if (is_same_run && catalog_.checkpoints.empty() && !catalog_.files.contains(kSummaryFile))
      return {};

    const bool could_resume = newest_resumable(catalog_.checkpoints) >= 0;
    listing_ = source_.destination.list(source_.folder, Destination::kAnyDepth);
    if (listing_.empty()) throw std::runtime_error("it changed while it was being read");
    std::ranges::for_each(catalog_.forget_missing(listing_), request_.warn);

    const bool is_superseded = !is_same_run || catalog_.run.supersedes(here_);
    const auto own_step = is_superseded ? std::nullopt : request_.seeker.step;
    const auto later = fetch_newest_after(own_step.value_or(-1));
    if (could_resume && !own_step && !later) {
      throw LostCopyError("every checkpoint in " + source_.folder +
                          " there is damaged or has lost files");
    }
    const bool is_bare = !request_.seeker.has_checkpoints && !finished_step(request_.run_dir);
    const bool went_on_elsewhere = later && catalog_.run.writer != here_.writer;
    if (is_superseded || is_bare || went_on_elsewhere) {
      fetch_everything();
    } else {
      mend(later);
    }
    return catalog_.run.directory == here_.directory ? rejected_ : std::set<int64_t>{};
  }

 private:
  // The run went back, and had no chance to record that.
  bool was_set_aside(int64_t step) const {
    const auto copy = find_set_aside(request_.run_dir, catalog_.checkpoints.at(step));
    return copy && request_.seeker.step && here_.rewinds.empty() && catalog_.run.rewinds.empty() &&
           !fs::exists(request_.run_dir / checkpoint_folder(step)) && !request_.find_fault(*copy);
  }

  std::optional<int64_t> fetch_newest_after(int64_t own_step) {
    for (const auto& [step, checkpoint] : std::views::reverse(catalog_.checkpoints)) {
      if (step <= own_step) break;
      if (!checkpoint.resumable) continue;
      if (!was_set_aside(step) && fetch_if_intact(step)) return step;
      rejected_.insert(step);
    }
    return std::nullopt;
  }

  bool fetch_if_intact(int64_t step) {
    const CheckpointCopy& checkpoint = catalog_.checkpoints.at(step);
    request_.inform("restoring " + checkpoint.folder + " from " + source_.folder +
                    " in the mirror");
    download(checkpoint.paths());
    if (const auto fault = request_.find_fault(inbox_ / checkpoint.folder)) {
      request_.warn("skipping " + checkpoint.folder + " in the mirror: " + *fault);
      fs::remove_all(inbox_ / checkpoint.folder);
      return false;
    }
    move(checkpoint.folder, checkpoint_folder(step));
    return true;
  }

  void fetch_everything() {
    request_.inform("restoring the run from " + source_.folder + " in the mirror");
    Checkpoints others = catalog_.checkpoints;
    std::erase_if(others, [&](const auto& entry) {
      return rejected_.contains(entry.first) ||
             fs::exists(request_.target / checkpoint_folder(entry.first));
    });
    download(Catalog{.checkpoints = others}.paths());
    for (const auto& [step, checkpoint] : others) move(checkpoint.folder, checkpoint_folder(step));
    if (catalog_.best && fs::exists(request_.target / checkpoint_folder(*catalog_.best)))
      link_best();
    fetch_records(catalog_.files);
    fetch_uncataloged([](const std::string&) { return true; });
    mark_as_restored(request_.target, catalog_.run);
  }

  // Other checkpoints that the directory lacks may have been deleted to save space, and stay away.
  void mend(std::optional<int64_t> later) {
    mend_best(later);
    learn_checksums(source_, catalog_);
    auto wanted = catalog_.files;
    std::erase_if(wanted,
                  [&](const auto& file) { return !needs_record(file.first, later.has_value()); });
    fetch_records(wanted);
    if (later)
      fetch_uncataloged(
          [&](const std::string& path) { return !fs::exists(request_.run_dir / path); });
    if (!fs::is_empty(request_.target)) write_text(request_.target / DSH_MEND_FILE, "");
  }

  // Without its best checkpoint, the run would rank the later ones differently.
  void mend_best(std::optional<int64_t> later) {
    const int64_t best = catalog_.best.value_or(-1);
    if (!catalog_.checkpoints.contains(best) || rejected_.contains(best) ||
        catalog_.checkpoints.at(best).is_spared) {
      return;
    }
    const bool is_complete =
        request_.seeker.step == finished_step(request_.run_dir) && !request_.seeker.has_checkpoints;
    if (is_complete && !request_.resumes_from_best) return;
    const auto is_here = [&](int64_t step) {
      return find_checkpoint(request_.run_dir, step) &&
             !(request_.resumes_from_best &&
               request_.find_fault(request_.run_dir / checkpoint_folder(step)));
    };
    const auto own = find_best(request_.run_dir);
    if (own && (later ? *own == best : *own >= best) && best != later && is_here(*own)) return;
    if (best == later || is_here(best) || fetch_if_intact(best)) link_best();
  }

  // They stay away from a run that was cleared to save space.
  bool has_lost_final_weights() const {
    if (!catalog_.files.contains(kSummaryFile) || needs_record(kSummaryFile, /*is_behind=*/true))
      return false;
    std::error_code absent;
    const uint64_t size = fs::file_size(request_.run_dir / kModelFile, absent);
    return absent ? request_.seeker.has_checkpoints : size != end_of(catalog_.files.at(kModelFile));
  }

  bool needs_record(const std::string& name, bool is_behind) const {
    if (!is_behind && name == kModelFile) return has_lost_final_weights();
    if (!is_behind && !declared_.is_history(name)) return false;
    if (name == kModelFile) {
      return !fs::exists(request_.run_dir / name) ||
             (catalog_.files.contains(kSummaryFile) && needs_record(kSummaryFile, is_behind));
    }
    std::ifstream file(request_.run_dir / name, std::ios::binary);
    if (!file) return true;
    const Pieces& pieces = catalog_.files.at(name);
    const auto differs = first_difference(file, pieces);
    if (!differs || is_behind) return differs.has_value();
    // Another directory has rows of its own, with other timings.
    if (catalog_.run.writer != here_.writer) return false;
    const int64_t step =
        std::min(request_.seeker.step.value_or(-1), newest_resumable(catalog_.checkpoints));
    return has_lost_rows(source_, file, *pieces.find(*differs), step);
  }

  void fetch_records(const std::map<std::string, Pieces>& records) const {
    download(Catalog{.files = records}.paths());
    for (const auto& [name, pieces] : records) {
      if (declared_.histories.contains(name))
        request_.inform("restoring " + name + " from the mirror");
      if (join_pieces(inbox_, pieces, request_.target / name)) continue;
      request_.warn("the mirror's " + name + " is damaged, so only its intact parts were restored");
    }
  }

  // Collections lie there under their own names. In format 1, so did logs that are folders.
  void fetch_uncataloged(const std::function<bool(const std::string&)>& wanted) const {
    Files files = listing_;
    std::erase_if(files, [&](const auto& file) {
      const std::string& path = file.first;
      const bool is_declared = declared_.is_in_a_collection(path) || declared_.is_in_a_log(path);
      return !is_declared || catalog_.files.contains(path) || !wanted(path);
    });
    source_.destination.download(source_.folder, request_.target, files);
  }

  void download(const Files& files) const {
    source_.destination.download(source_.folder, inbox_, files);
    for (const auto& [path, size] : files) {
      std::error_code gone;
      if (fs::file_size(inbox_ / path, gone) != size) {
        throw std::runtime_error(source_.folder + "/" + path + " did not arrive whole");
      }
    }
  }

  void move(const std::string& from, const fs::path& to) const {
    fs::create_directories((request_.target / to).parent_path());
    fs::rename(inbox_ / from, request_.target / to);
  }

  void link_best() const {
    const fs::path link = request_.target / best_link();
    const std::string name = numbered("step", *catalog_.best);
    fs::create_directories(link.parent_path());
    std::error_code unsupported;
    fs::create_directory_symlink(name, link, unsupported);
    if (unsupported) write_text(link, name + "\n");
  }

  const RestoreRequest& request_;
  const Identity& here_ = request_.seeker.run;
  const DeclaredFiles& declared_ = request_.declared;
  Source source_;
  Catalog catalog_;
  fs::path inbox_ = request_.scratch / "inbox";
  Files listing_;
  std::set<int64_t> rejected_;
};

}  // namespace

std::set<int64_t> fetch_run(Destination& destination, Found found, const RestoreRequest& request) {
  // An earlier attempt may have broken off.
  fs::remove_all(request.scratch / "inbox");
  fs::remove_all(request.target);
  fs::create_directories(request.target);
  return Fetcher(destination, std::move(found), request).fetch();
}

}  // namespace dshost::ckpt
