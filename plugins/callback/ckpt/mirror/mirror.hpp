// --ckpt.mirror, as the plugin sees it: options, threads and messages.
#pragma once

#include <dshost/replica.h>

#include <dshost/sdk/courier.hpp>

#include "restore.hpp"
#include "uploader.hpp"

namespace dshost::ckpt {

// Every rank makes the same calls, and rank 0 does the work. Without the option they do nothing.
class Mirror {
 public:
  explicit Mirror(Host host);

  // Collective.
  void restore(const dsh_restore& request);

  // Begins copying. `rules` are those of the checkpoint at `step`, if the run resumes from one.
  void start(const Retention& rules, int64_t step);
  // Rank 0 only, after retention has acted on a commit.
  void follow(const Retention& rules, int64_t committed);
  // Collective. Waits for the copies that are still due.
  void finish(bool suspended);
  // Collective. Copies what a run that had already finished still lacks.
  void catch_up();
  // Gives the last commit a moment to arrive.
  void fail();

 private:
  struct Mailbox {
    std::mutex mutex;
    Orders orders;
  };

  // Each waits together with the other ranks, once.
  std::optional<Found> look_for_lost_run() const;
  std::optional<Found> look_for_continuation() const;
  // Explains a failure of `step` as one that the run cannot start without.
  void insist(const std::function<void()>& step) const;
  Warn warner() const;
  void clear_scratch() const;
  void post(const std::function<void(Orders&)>& change);

  Host host_;
  const dsh_run& run_ = host_.service<dsh_run>(DSH_RUN);
  std::optional<std::string> address_ = host_.option<std::optional<std::string>>("mirror");
  std::optional<std::string> named_ = host_.option<std::optional<std::string>>("mirror-run");
  std::optional<double> wait_ = host_.option<std::optional<double>>("mirror-wait");
  std::filesystem::path scratch_ = std::filesystem::path(run_.directory) / ".mirror";
  Identity identity_;
  std::shared_ptr<Mailbox> mailbox_ = std::make_shared<Mailbox>();
  std::optional<Courier> courier_;
};

}  // namespace dshost::ckpt
