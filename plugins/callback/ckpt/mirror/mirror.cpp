#include "mirror.hpp"

#include <unistd.h>

#include <array>
#include <climits>
#include <cmath>
#include <future>
#include <nlohmann/json.hpp>

#include "local_run.hpp"

namespace dshost::ckpt {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A scheduler gives a stop little time, and `slurm` requeues only after this.
constexpr Courier::Seconds kWaitAfterStop = 1min;
constexpr Courier::Seconds kWaitAfterFinish = 30min;
constexpr Courier::Seconds kWaitAfterFailure = 10s;
// A mount that hangs reports no error.
constexpr auto kWaitForSearch = 10min;
// Nobody is there to start a restarted job again.
constexpr int kAttempts = 3;
constexpr int kAttemptsAtRestart = 6;

template <class Result>
bool is_ready(const std::future<Result>& future, std::chrono::milliseconds patience) {
  return future.wait_for(patience) == std::future_status::ready;
}

// The host has made a folder's path absolute.
std::unique_ptr<Destination> open(const std::string& address, const fs::path& scratch,
                                  const std::stop_token& stop) {
  return address.starts_with('/') ? open_folder(address) : open_rclone(address, scratch, stop);
}

template <class Read>
auto with_retries(const Seeker& seeker, const std::stop_token& stop, const Read& read) {
  for (int attempt = 1;; ++attempt) {
    try {
      return read();
    } catch (const UsageError&) {
      throw;
    } catch (const LostCopyError&) {
      throw;
    } catch (const std::exception&) {
      if (attempt == (seeker.is_restart ? kAttemptsAtRestart : kAttempts) || stop.stop_requested())
        throw;
    }
    std::this_thread::sleep_for(1s * (1 << (attempt - 1)));
  }
}

std::optional<std::string> find_fault(const Host& host, const dsh_restore& request,
                                      const fs::path& checkpoint) {
  try {
    host.check(request.verify(&request, checkpoint.c_str()));
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return std::nullopt;
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

bool is_inside(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

// A resume may raise the limits, but they set a schedule's length, so they tell two runs apart.
std::string with_limits(const Host& host, const char* settings) {
  const auto all = nlohmann::json::parse(host.table().settings_json(&host.table()));
  auto chosen = nlohmann::json::parse(settings);
  for (const char* name : {"max-steps", "max-epochs"}) chosen[name] = all.at(name);
  return chosen.dump();
}

}  // namespace

Mirror::Mirror(Host host) : host_(host) {
  if (!address_ && named_) throw UsageError("--ckpt.mirror-run needs --ckpt.mirror");
  if (address_ && is_inside(*address_, run_.directory)) {
    throw UsageError("--ckpt.mirror is inside the run directory, and would be lost with it");
  }
}

void Mirror::restore(const dsh_restore& request) {
  const std::string_view resume = request.resume;
  resumes_from_best_ = resume == "best";
  goes_back_ = resumes_from_best_ || (request.folder == nullptr && resume != "never");
  if (!address_) return;
  if (run_.rank == 0) {
    identity_ = {.directory = run_.directory,
                 .host = host_name(),
                 .settings = with_limits(host_, request.settings)};
    identify_directory(run_dir_, identity_);
    clear_scratch();
  }
  if (request.folder == nullptr) {
    wait_together(host_, [](auto) { return true; });
    fetch(std::nullopt, {}, request);
    if (run_.rank == 0) announce();
    return;
  }
  const Seeker seeker{.run = identity_,
                      .named = named_,
                      .step = request.is_lost != 0 ? std::nullopt : std::optional(request.step),
                      .has_checkpoints = has_checkpoints(run_dir_),
                      .is_restart = request.is_restart != 0,
                      .held_step = held_step(run_dir_, identity_, *address_)};
  const bool is_missing = address_->starts_with('/') && ::access(address_->c_str(), F_OK) != 0;
  const auto found = search(seeker);
  fetch(found, seeker, request);
  if (!found && seeker.held_step >= 0) {
    host_.warn("the mirror has lost its copy of this run, and gets a new one");
  } else if (resume == "auto" && !seeker.step && !seeker.has_checkpoints &&
             fs::is_empty(request.folder)) {
    const std::string sequel = ", so the run starts from step 0";
    if (is_missing) return host_.warn("the mirror " + *address_ + " does not exist yet" + sequel);
    host_.info("the mirror has no checkpoint of this run" + sequel);
  }
}

// It owns all that it uses, so that one that hangs can be left behind.
std::optional<Found> Mirror::search(const Seeker& seeker) const {
  std::stop_source stop;
  std::packaged_task task([address = *address_, seeker, scratch = scratch_,
                           token = stop.get_token()] {
    return with_retries(seeker, token,
                        [&] { return find_run(*open(address, scratch, token), seeker, scratch); });
  });
  auto answer = task.get_future();
  std::thread(std::move(task)).detach();
  const auto deadline = std::chrono::steady_clock::now() + kWaitForSearch;
  wait_together(host_, [&](auto patience) {
    return is_ready(answer, patience) || std::chrono::steady_clock::now() >= deadline;
  });
  stop.request_stop();
  std::optional<Found> found;
  insist(seeker, [&] {
    if (!is_ready(answer, 0s)) throw std::runtime_error("it does not answer");
    found = answer.get();
  });
  return found;
}

void Mirror::fetch(const std::optional<Found>& found, const Seeker& seeker,
                   const dsh_restore& request) {
  std::future<std::set<int64_t>> rejected;
  if (found) {
    rejected = std::async(std::launch::async, [&] {
      const RestoreRequest wanted{
          .seeker = seeker,
          .run_dir = run_dir_,
          .target = request.folder,
          .scratch = scratch_,
          .resumes_from_best = resumes_from_best_,
          .find_fault = [&](const fs::path& path) { return find_fault(host_, request, path); },
          .inform = [&](const std::string& text) { host_.info(text); },
          .warn = [&](const std::string& text) { host_.warn(text); },
          .declared = declared_};
      return with_retries(
          seeker, {}, [&] { return fetch_run(*open(*address_, scratch_, {}), *found, wanted); });
    });
  }
  wait_together(host_, [&](auto patience) { return !found || is_ready(rejected, patience); });
  if (run_.rank == 0) clear_scratch();
  if (found) insist(seeker, [&] { mailbox_->orders.rejected = rejected.get(); });
}

// A run that does not look for itself leaves the same sign as one that does, without waiting. Were
// it restarted before its first copy, it would otherwise take the mirror for unmounted.
void Mirror::announce() {
  courier_.emplace(host_, "the mirror",
                   [address = *address_, scratch = scratch_ / "announcement",
                    host = host_](const std::stop_token& stop) {
                     try {
                       list_for_certain(*open(address, scratch, stop), "", 2, scratch);
                     } catch (const std::exception& error) {
                       // The first copy will warn of it.
                       if (!stop.stop_requested())
                         host.debug(std::string("the mirror: ") + error.what());
                     }
                     return true;
                   });
}

void Mirror::insist(const Seeker& seeker, const std::function<void()>& step) const {
  const std::string need = "the run may have to resume from the mirror " + *address_;
  const std::string way_out = seeker.step ? "to go on from step " + std::to_string(*seeker.step) +
                                                " in the run directory, leave out --ckpt.mirror."
                                          : "to start from step 0, pass --resume never.";
  try {
    step();
  } catch (const UsageError&) {
    throw;
  } catch (const LostCopyError& error) {
    throw std::runtime_error(need + ", but " + error.what() + ".\nOr, " + way_out);
  } catch (const std::exception& error) {
    throw std::runtime_error(need + ", which cannot be read or written: " + error.what() +
                             "\nRun again once it can; or, " + way_out);
  }
}

void Mirror::clear_scratch() const {
  std::error_code ignored;
  fs::remove_all(scratch_, ignored);
}

void Mirror::spare(int64_t step) {
  post([&](Orders& orders) { orders.spared.insert(step); });
}

void Mirror::start(const Retention& rules, int64_t step) {
  if (run_.rank != 0) return;
  // Even without the option, since a later start may have it again.
  if (goes_back_) note_rewind(run_dir_, step);
  if (!address_) return;
  identify_directory(run_dir_, identity_);
  post([&](Orders& orders) {
    orders.rules = rules;
    orders.committed = step;
  });
  host_.info("mirroring to " + identity_.folder() + " in " + *address_);
  courier_.emplace(
      host_, "the mirror",
      [address = *address_, run = identity_, run_dir = run_dir_, scratch = scratch_,
       mailbox = mailbox_, uploader = Uploader(identity_, run_dir_, scratch_, declared_)](
          const std::stop_token& stop) mutable {
        const bool is_all = uploader.run_round(*open(address, scratch, stop), mailbox->collect());
        note_held_step(run_dir, run, address, uploader.resume_point());
        return is_all;
      });
}

Orders Mirror::Mailbox::collect() {
  const std::scoped_lock lock(mutex);
  Orders collected = orders;
  orders.saved.clear();
  orders.removed.clear();
  orders.has_ended = false;
  return collected;
}

void Mirror::post(const std::function<void(Orders&)>& change) {
  const std::scoped_lock lock(mailbox_->mutex);
  change(mailbox_->orders);
}

void Mirror::follow(const Retention& rules, int64_t committed,
                    const std::vector<int64_t>& removed) {
  if (!courier_) return;
  post([&](Orders& orders) {
    orders.rules = rules;
    orders.committed = committed;
    orders.saved.push_back(committed);
    orders.removed.insert(orders.removed.end(), removed.begin(), removed.end());
  });
  courier_->wake();
}

void Mirror::finish(bool suspended) {
  if (!address_) return;
  post([](Orders& orders) { orders.has_ended = true; });
  const Courier::Seconds usual = suspended ? kWaitAfterStop : kWaitAfterFinish;
  const auto shortfall = deliver_last(host_, courier_, wait_ ? Courier::Seconds(*wait_) : usual);
  if (run_.rank != 0) return;
  clear_scratch();
  if (!shortfall) return host_.info("the mirror is up to date");
  host_.warn("the mirror is not up to date: " + *shortfall +
             "\nRunning this command again catches it up, even if the run has finished; " +
             "--ckpt.mirror-wait allows more time.");
}

// The rules are not loaded, and a checkpoint may have left the run directory to save space. So all
// stay.
void Mirror::catch_up() {
  if (!address_) return;
  start(Retention{}, finished_step(run_dir_).value_or(0));
  finish(/*suspended=*/false);
}

void Mirror::fail() {
  if (!courier_) return;
  const auto limit = std::min(kWaitAfterFailure, Courier::Seconds(wait_.value_or(HUGE_VAL)));
  courier_->hurry(limit);
  courier_->has_ended(limit);
}

}  // namespace dshost::ckpt
