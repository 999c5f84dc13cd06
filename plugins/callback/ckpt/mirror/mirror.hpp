// --ckpt.mirror, as the plugin sees it: options, threads and messages.
#pragma once

#include <dshost/replica.h>

#include <dshost/sdk/courier.hpp>
#include <dshost/sdk/directory.hpp>

#include "restore.hpp"
#include "uploader.hpp"

namespace dshost::ckpt {

// Every rank makes the same calls, and rank 0 does the work. Without the option they do nothing.
class Mirror {
 public:
  explicit Mirror(Host host);

  // Collective.
  void restore(const dsh_restore& request);

  // Before the start. The run stops ranking this checkpoint, only because its directory lacks it.
  void spare(int64_t step);
  // Begins copying. `rules` are those of the checkpoint at `step`, if the run resumes from one.
  void start(const Retention& rules, int64_t step);
  // Rank 0 only, after retention has acted on a commit by deleting `removed`.
  void follow(const Retention& rules, int64_t committed, const std::vector<int64_t>& removed);
  // Collective. Waits for the copies that are still due.
  void finish(bool suspended);
  // Collective. Copies what a run that had already finished still lacks.
  void catch_up();
  // Gives the last commit a moment to arrive.
  void fail();

 private:
  struct Mailbox {
    Orders collect();

    std::mutex mutex;
    Orders orders;
  };

  // Each waits together with the other ranks, once.
  std::optional<Found> search(const Seeker& seeker) const;
  void fetch(const std::optional<Found>& found, const Seeker& seeker, const dsh_restore& request);

  void announce();
  // Explains a failure of `step` as one that the run cannot start without.
  void insist(const Seeker& seeker, const std::function<void()>& step) const;
  void clear_scratch() const;
  void post(const std::function<void(Orders&)>& change);

  Host host_;
  const dsh_run& run_ = host_.service<dsh_run>(DSH_RUN);
  std::optional<std::string> address_ = host_.option<std::optional<std::string>>("mirror");
  std::optional<std::string> named_ = host_.option<std::optional<std::string>>("mirror-run");
  std::optional<double> wait_ = host_.option<std::optional<double>>("mirror-wait");
  std::filesystem::path run_dir_ = output_directory(host_);
  std::filesystem::path scratch_ = run_dir_ / ".mirror";
  DeclaredFiles declared_ = declared_files(host_.service<dsh_directory>(DSH_DIRECTORY));
  Identity identity_;
  bool resumes_from_best_ = false;
  bool goes_back_ = false;  // the user has named the checkpoint to start from
  std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  std::optional<Courier> courier_;
};

}  // namespace dshost::ckpt
