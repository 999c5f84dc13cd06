#include "core/loop/replicas.hpp"

#include <dshost/replica.h>
#include <sys/stat.h>

#include <ranges>

#include "core/job.hpp"
#include "core/loop/start.hpp"
#include "core/store/layout.hpp"
#include "core/store/restoration.hpp"
#include "core/store/run_files.hpp"

namespace dshost {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Damage = std::map<int64_t, std::string>;  // what is wrong, by step

// Remembers which checkpoints are intact, through renames, so that each is read only once.
class Verifier {
 public:
  // Throws if it is damaged.
  void verify(const fs::path& path) {
    const store::Checkpoint checkpoint(path);
    faults_.erase(key_of(checkpoint));
    verify_once(checkpoint);
  }

  // The newest in `folder` that is intact and can resume. Notes the damaged ones after it.
  std::optional<store::Checkpoint> newest(const fs::path& folder, Damage& damage) {
    const auto steps = store::find_steps(folder);
    for (const auto& [step, path] : std::views::reverse(steps)) {
      try {
        store::Checkpoint checkpoint(path);
        if (checkpoint.info().step != step) throw std::runtime_error("it is misnamed");
        if (!checkpoint.can_resume()) continue;
        verify_once(checkpoint);
        return checkpoint;
      } catch (const store::NewerFormatError&) {
        throw;
      } catch (const std::runtime_error& error) {
        damage[step] = error.what();
      }
    }
    return std::nullopt;
  }

 private:
  using Key = std::tuple<dev_t, ino_t, int64_t>;

  static Key key_of(const store::Checkpoint& checkpoint) {
    struct stat status{};
    if (::stat(checkpoint.path().c_str(), &status) != 0) {
      throw std::system_error(errno, std::generic_category(), checkpoint.path());
    }
    return {status.st_dev, status.st_ino, checkpoint.info().step};
  }

  void verify_once(const store::Checkpoint& checkpoint) {
    const auto [fault, is_new] = faults_.try_emplace(key_of(checkpoint));
    try {
      if (is_new) checkpoint.verify();
    } catch (...) {
      fault->second = std::current_exception();
    }
    if (fault->second) std::rethrow_exception(fault->second);
  }

  std::map<Key, std::exception_ptr> faults_;
};

struct Request : dsh_restore {
  const dsh_host* host;
  Verifier* verifier;
};

dsh_error* verify_for_replica(const dsh_restore* given, const char* path) noexcept {
  const auto& request = static_cast<const Request&>(*given);
  try {
    request.verifier->verify(path);
  } catch (const store::NewerFormatError&) {
    return nullptr;  // not damaged, so it must not be passed over; the resume will refuse it
  } catch (const std::exception& error) {
    return request.host->make_error(DSH_ERROR_FAILURE, error.what());
  }
  return nullptr;
}

std::string result_settings(const Context& context) {
  json settings = context.job.result_settings;
  if (context.settings.find<int64_t>("global-batch-size")) settings.erase("batch-size");
  return settings.dump();
}

bool names_its_own(const std::string& resume) {
  return resume == "auto" || resume == "last" || resume == "best";
}

// Rank 0's part, where the run is to go on from what it has saved.
class OwnRun {
 public:
  OwnRun(const Context& context, const RunDirectory& directory, std::string resume)
      : context_(&context), directory_(&directory), resume_(std::move(resume)) {}

  Request describe(const dsh_restore& common, const fs::path& folder) {
    const auto step = find_step();
    Request request{common, &context_->host.table(), &verifier_};
    request.folder = folder.c_str();
    request.is_lost = step ? 0 : 1;
    request.step = step.value_or(0);
    request.verify = verify_for_replica;
    return request;
  }

  // Nothing where the start has no use for it, or has to explain why there is none.
  std::optional<store::Checkpoint> resume_point() {
    if (resume_ == "best" || finished_step()) return std::nullopt;
    Damage damage;
    auto checkpoint = newest(damage);
    if (!checkpoint || (resume_ == "last" && !damage.empty())) return std::nullopt;
    damage.merge(first_damage_);
    for (const auto& [step, fault] : std::views::reverse(damage)) {
      const char* action = step > checkpoint->info().step ? "passing over " : "found a fault in ";
      context_->host.warn(action + store::step_name(step) + ": " + fault);
    }
    return checkpoint;
  }

 private:
  std::optional<int64_t> finished_step() const {
    const auto summary = directory_->finished_summary();
    if (resume_ != "auto" || !summary || !is_complete(*context_, *summary)) return std::nullopt;
    return summary->at("step").get<int64_t>();
  }

  std::optional<store::Checkpoint> newest(Damage& damage) {
    const fs::path folder = context_->job.run_dir / kCheckpointsFolder;
    store::CheckpointStore(folder).recover();
    return verifier_.newest(folder, damage);
  }

  std::optional<int64_t> find_step() {
    if (const auto step = finished_step()) return step;
    const auto checkpoint = newest(first_damage_);
    return checkpoint ? std::optional(checkpoint->info().step) : std::nullopt;
  }

  const Context* context_;
  const RunDirectory* directory_;
  std::string resume_;
  Verifier verifier_;
  Damage first_damage_;  // before anything was restored
};

}  // namespace

Restored restore_from_replicas(const Context& context, const RunDirectory& directory) {
  static_assert(std::string_view(DSH_RUN_ID_FILE) == kRunIdFile);
  const store::Restoration restoration(context.job.run_dir);
  const auto warn = [&](const std::string& text) { context.host.warn(text); };
  if (context.leads()) restoration.recover(warn);

  const auto resume = context.settings.get<std::string>("resume");
  const bool may_have_begun = context.leads() && context.job.is_restart && resume != "never" &&
                              !names_its_own(resume) && directory.is_unused();
  const bool seeks_its_own = may_have_begun || (context.leads() && names_its_own(resume));
  const std::string settings = result_settings(context);
  const dsh_restore common{.size = DSH_RESTORE_SIZE,
                           .settings = settings.c_str(),
                           .resume = resume.c_str(),
                           .is_restart = context.job.is_restart ? 1 : 0};
  std::optional<OwnRun> own;
  for (const Instance& plugin : context.plugins.all()) {
    const auto replica = find_interface<dsh_replica>(plugin, DSH_REPLICA);
    if (!replica || (*replica)->restore == nullptr) continue;
    if (!seeks_its_own) {
      replica->call(&dsh_replica::restore, &common);
      continue;
    }
    if (!own) own.emplace(context, directory, may_have_begun ? "auto" : resume);
    const auto fill = [&](const fs::path& folder) {
      const Request request = own->describe(common, folder);
      replica->call(&dsh_replica::restore, static_cast<const dsh_restore*>(&request));
    };
    restoration.restore(fill, warn);
  }
  if (!own) return {};
  return {own->resume_point(), may_have_begun && !directory.is_unused()};
}

void let_replicas_catch_up(const Context& context) {
  for (const Instance& plugin : context.plugins.all()) {
    const auto replica = find_interface<dsh_replica>(plugin, DSH_REPLICA);
    if (replica && (*replica)->catch_up != nullptr) replica->call(&dsh_replica::catch_up);
  }
}

}  // namespace dshost
