#include "core/resume/replicas.hpp"

#include <dshost/replica.h>
#include <sys/stat.h>

#include <dshost/sdk/run_layout.hpp>
#include <ranges>

#include "core/job/job.hpp"
#include "core/store/layout.hpp"
#include "core/store/restoration.hpp"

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
        if (checkpoint.info().step != step)
          throw std::runtime_error("it is misnamed: it holds another step");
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

std::string result_settings(const Job& job) {
  json settings = job.result_settings;
  if (!settings.at("global-batch-size").is_null()) settings.erase("batch-size");
  return settings.dump();
}

// Rank 0's part, where the run is to go on from what it has saved.
class OwnRun {
 public:
  OwnRun(Host host, const RunRecords& records, ResumeFrom resume, Limits limits)
      : host_(host), records_(&records), resume_(std::move(resume)), limits_(limits) {}

  Request describe(const dsh_restore& common, const fs::path& folder) {
    const auto step = find_step();
    Request request{common, &host_.table(), &verifier_};
    request.folder = folder.c_str();
    request.is_lost = step ? 0 : 1;
    request.step = step.value_or(0);
    request.verify = verify_for_replica;
    return request;
  }

  // Nothing where the start has no use for it, or has to explain why there is none.
  std::optional<store::Checkpoint> resume_point() {
    if (resume_.is(ResumeFrom::Kind::kBest) || finished_step()) return std::nullopt;
    Damage damage;
    auto checkpoint = newest(damage);
    if (!checkpoint || (resume_.is(ResumeFrom::Kind::kLast) && !damage.empty()))
      return std::nullopt;
    damage.merge(first_damage_);
    for (const auto& [step, fault] : std::views::reverse(damage)) {
      const char* action = step > checkpoint->info().step ? "skipping " : "found a fault in ";
      host_.warn(action + store::step_name(step) + ": " + fault);
    }
    return checkpoint;
  }

 private:
  std::optional<int64_t> finished_step() const {
    const auto summary = records_->complete_summary(limits_);
    if (!resume_.is_auto() || !summary) return std::nullopt;
    return summary->at("step").get<int64_t>();
  }

  std::optional<store::Checkpoint> newest(Damage& damage) {
    const fs::path folder = records_->path() / kCheckpointsFolder;
    store::CheckpointStore(folder).recover();
    return verifier_.newest(folder, damage);
  }

  std::optional<int64_t> find_step() {
    if (const auto step = finished_step()) return step;
    const auto checkpoint = newest(first_damage_);
    return checkpoint ? std::optional(checkpoint->info().step) : std::nullopt;
  }

  Host host_;
  const RunRecords* records_;
  ResumeFrom resume_;
  Limits limits_;
  Verifier verifier_;
  Damage first_damage_;  // before anything was restored
};

}  // namespace

Restored restore_from_replicas(const Job& job, const Plugins& plugins, const RunRecords& records,
                               const ResumeFrom& resume, const Limits& limits) {
  const Host host(job.host);
  const bool leads = job.rank == 0;
  const store::Restoration restoration(job.run_dir);
  const auto warn = [&](const std::string& text) { host.warn(text); };
  if (leads) restoration.recover(warn);

  const bool may_have_begun = leads && job.is_restart && resume.is_path() && records.is_empty();
  const bool seeks_its_own = may_have_begun || (leads && !resume.is_path() && !resume.is_never());
  const std::string settings = result_settings(job);
  const dsh_restore common{.size = DSH_RESTORE_SIZE,
                           .settings = settings.c_str(),
                           .resume = resume.text().c_str(),
                           .is_restart = job.is_restart ? 1 : 0};
  std::optional<OwnRun> own;
  for (const Instance& plugin : plugins.all()) {
    const auto replica = find_interface<dsh_replica>(plugin, DSH_REPLICA);
    if (!replica || (*replica)->restore == nullptr) continue;
    if (!seeks_its_own) {
      replica->call(&dsh_replica::restore, &common);
      continue;
    }
    if (!own) own.emplace(host, records, may_have_begun ? ResumeFrom() : resume, limits);
    const auto fill = [&](const fs::path& folder) {
      const Request request = own->describe(common, folder);
      replica->call(&dsh_replica::restore, static_cast<const dsh_restore*>(&request));
    };
    restoration.restore(fill, warn);
  }
  if (!own) return {};
  return {own->resume_point(), may_have_begun && !records.is_empty()};
}

void let_replicas_catch_up(const Plugins& plugins) {
  for (const Instance& plugin : plugins.all()) {
    const auto replica = find_interface<dsh_replica>(plugin, DSH_REPLICA);
    if (replica && (*replica)->catch_up != nullptr) replica->call(&dsh_replica::catch_up);
  }
}

}  // namespace dshost
