#include "core/resume/checkpoint_writer.hpp"

#include <dshost/directory.h>

#include <dshost/sdk/run_layout.hpp>

#include "core/job/job.hpp"
#include "core/resume/plugin_state.hpp"
#include "core/store/durable_file.hpp"
#include "core/store/layout.hpp"

namespace dshost {
namespace {

std::string receipt_key(int64_t serial, int32_t rank) {
  return "receipt/" + std::to_string(serial) + "/" + std::to_string(rank);
}

}  // namespace

CheckpointWriter::CheckpointWriter(const Job& job, const Ranks& ranks, Events& events)
    : ranks_(&ranks),
      events_(&events),
      store_(job.run_dir / kCheckpointsFolder),
      service_(*this, ranks.host(),
               {.size = DSH_CHECKPOINTS_SIZE,
                .list = CheckpointsService::serve<&CheckpointWriter::list>,
                .remove = CheckpointsService::serve<&CheckpointWriter::remove>,
                .link = CheckpointsService::serve<&CheckpointWriter::link>}) {
  service_.offer(*job.services, DSH_CHECKPOINTS);
  for (const DeclaredFile& file : job.declared_files) {
    if (file.kind == DSH_FILE_HISTORY) histories_.push_back(job.run_dir / file.path);
  }
}

void CheckpointWriter::start(store::CheckpointInfo info, store::Snapshot snapshot,
                             std::function<void()> check) {
  writing_ = std::move(info);
  writing_.run_id = run_id_;
  write_ = std::async(std::launch::async, [this, snapshot = std::move(snapshot),
                                           check = std::move(check), serial = ++serial_]() mutable {
    try {
      std::exchange(check, nullptr)();
      write(writing_, std::move(snapshot), serial);
    } catch (const std::exception& error) {
      store_.abandon(writing_.step);
      throw std::runtime_error("the checkpoint of step " + std::to_string(writing_.step) +
                               " was not saved: " + error.what());
    }
  });
}

// Writers run no collectives, so receipts reach rank 0 through the mailbox.
void CheckpointWriter::write(const store::CheckpointInfo& info, store::Snapshot snapshot,
                             int64_t serial) const {
  const Host& host = ranks_->host();
  const auto* group = host.find_service<dsh_group>(DSH_GROUP);
  const int32_t rank = ranks_->rank();
  std::vector<std::string> receipts{store_.stage(info.step, rank, std::move(snapshot))};
  if (rank != 0) {
    const std::string& receipt = receipts.front();
    host.check(
        group->post(group, receipt_key(serial, rank).c_str(), receipt.data(), receipt.size()));
    return;
  }

  const auto receive = [](void* target, const void* data, uint64_t length) {
    static_cast<std::string*>(target)->assign(static_cast<const char*>(data), length);
  };
  for (int32_t other = 1; other < info.world_size; ++other) {
    host.check(
        group->take(group, receipt_key(serial, other).c_str(), receive, &receipts.emplace_back()));
  }
  // After a power cut, the history must reach at least as far as the newest checkpoint.
  for (const std::filesystem::path& history : histories_) {
    if (is_regular_file(history)) store::sync_path(history);
  }
  store_.commit(info, receipts);
}

void CheckpointWriter::poll() {
  if (write_.valid() && write_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    wait();
}

void CheckpointWriter::wait() {
  if (!write_.valid()) return;
  const ActivityScope scope = events_->during(Activity::kSaving);
  write_.get();
  if (!ranks_->leads()) return;
  if (index_) index_->add(writing_.step, writing_.reasons);
  const std::filesystem::path path = public_path_of(writing_.step);
  const dsh_checkpoint checkpoint = describe_checkpoint(writing_, path);
  ranks_->host().debug("saved " + path.string());
  events_->emit({.type = DSH_EVENT_COMMITTED, .checkpoint = &checkpoint});
}

void CheckpointWriter::finish_quietly() noexcept {
  if (write_.valid()) write_.wait();
}

std::filesystem::path CheckpointWriter::public_path_of(int64_t step) const {
  return weakly_canonical(store_.path_of(step));
}

store::CheckpointIndex& CheckpointWriter::index() {
  if (!ranks_->leads()) throw std::logic_error("only rank 0 manages checkpoints");
  return index_ ? *index_ : index_.emplace(store_, run_id_);
}

void CheckpointWriter::list(void (*visit)(void*, const dsh_checkpoint*), void* visitor) {
  const std::string folder = public_path_of(0).remove_filename();
  std::string path;
  // From a copy, since a visitor may remove what it is shown.
  const auto& all = index().checkpoints();
  for (const auto& [step, reasons] :
       std::vector<std::pair<int64_t, uint32_t>>(all.begin(), all.end())) {
    path.assign(folder).append(store::step_name(step));
    const dsh_checkpoint described{DSH_CHECKPOINT_SIZE, reasons, step, path.c_str()};
    visit(visitor, &described);
  }
}

void CheckpointWriter::remove(int64_t step) { index().remove(step); }

void CheckpointWriter::link(const char* name, int64_t step) { index().link(name, step); }

}  // namespace dshost
