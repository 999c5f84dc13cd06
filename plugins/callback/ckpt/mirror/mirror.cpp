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
constexpr Courier::Seconds kWaitForNews = 10s;

template <class Result>
bool is_ready(const std::future<Result>& future, std::chrono::milliseconds patience) {
  return future.wait_for(patience) == std::future_status::ready;
}

// The host has made a folder's path absolute.
std::unique_ptr<Destination> open(const std::string& address, const fs::path& scratch,
                                  const std::stop_token& stop) {
  return address.starts_with('/') ? open_folder(address) : open_rclone(address, scratch, stop);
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
  if (!address_) return;
  if (run_.rank == 0) {
    identity_ = {.directory = run_.directory,
                 .host = host_name(),
                 .settings = with_limits(host_, request.settings)};
    identify_directory(identity_);
    clear_scratch();
  }
  std::optional<Found> found;
  if (request.is_lost != 0) {
    found = look_for_lost_run();
  } else if (request.folder != nullptr) {
    found = look_for_continuation();
  } else {
    wait_together(host_, [](auto) { return true; });
  }
  std::future<void> fetched;
  if (found) {
    host_.info("restoring the run from " + found->folder + " in the mirror");
    fetched = std::async(std::launch::async, [&] {
      fetch_run(*open(*address_, scratch_, {}), *found, request.folder, scratch_, warner());
    });
  }
  wait_together(host_, [&](auto patience) { return !found || is_ready(fetched, patience); });
  if (run_.rank == 0) clear_scratch();
  if (found) insist([&] { fetched.get(); });
}

std::optional<Found> Mirror::look_for_lost_run() const {
  auto search = std::async(std::launch::async, [&] {
    return find_run(*open(*address_, scratch_, {}), identity_, named_, scratch_, warner());
  });
  wait_together(host_, [&](auto patience) { return is_ready(search, patience); });
  clear_scratch();
  std::optional<Found> found;
  insist([&] { found = search.get(); });
  if (found) return found;
  if (address_->starts_with('/') && !fs::exists(*address_)) {
    host_.warn("the mirror " + *address_ + " does not exist yet, so the run starts from step 0; " +
               "if its disk is not mounted, mount it and start again with an empty run directory");
  } else {
    host_.info("the mirror has no checkpoint of this run, so it starts from step 0");
  }
  return std::nullopt;
}

// The run can do without an answer, so a search that hangs is left behind.
std::optional<Found> Mirror::look_for_continuation() const {
  std::stop_source stop;
  std::packaged_task task([address = *address_, run = identity_, scratch = scratch_ / "search",
                           token = stop.get_token()] {
    return find_continuation(*open(address, scratch, token), run, scratch);
  });
  auto search = task.get_future();
  std::thread(std::move(task)).detach();
  const auto deadline = std::chrono::steady_clock::now() + kWaitForNews;
  wait_together(host_, [&](auto patience) {
    return is_ready(search, patience) || std::chrono::steady_clock::now() >= deadline;
  });
  stop.request_stop();
  try {
    if (is_ready(search, 0s)) return search.get();
  } catch (const std::exception& error) {
    host_.debug(std::string("the mirror: ") + error.what());  // the first copy will warn of it
  }
  return std::nullopt;
}

void Mirror::insist(const std::function<void()>& step) const {
  try {
    step();
  } catch (const UsageError&) {
    throw;
  } catch (const std::exception& error) {
    throw std::runtime_error(
        "the run may have to resume from the mirror " + *address_ + ", which cannot be read: " +
        error.what() + "\nRun again once it can; or, to start from step 0, pass --resume never.");
  }
}

Warn Mirror::warner() const {
  return [host = host_](const std::string& text) { host.warn(text); };
}

void Mirror::clear_scratch() const {
  std::error_code ignored;
  fs::remove_all(scratch_, ignored);
}

void Mirror::start(const Retention& rules, int64_t step) {
  if (!address_ || run_.rank != 0) return;
  identify_directory(identity_);
  mailbox_->orders = {.rules = rules, .committed = step, .first_step = step};
  host_.info("mirroring to " + identity_.folder() + " in " + *address_);
  courier_.emplace(host_, "the mirror",
                   [address = *address_, scratch = scratch_, mailbox = mailbox_,
                    uploader = Uploader(identity_, scratch_)](const std::stop_token& stop) mutable {
                     std::unique_lock lock(mailbox->mutex);
                     const Orders orders = mailbox->orders;
                     lock.unlock();
                     return uploader.run_round(*open(address, scratch, stop), orders);
                   });
}

void Mirror::post(const std::function<void(Orders&)>& change) {
  const std::scoped_lock lock(mailbox_->mutex);
  change(mailbox_->orders);
  ++mailbox_->orders.revision;
}

void Mirror::follow(const Retention& rules, int64_t committed) {
  if (!courier_) return;
  post([&](Orders& orders) {
    orders.rules = rules;
    orders.committed = committed;
  });
  courier_->wake();
}

void Mirror::finish(bool suspended) {
  if (!address_) return;
  post([](Orders&) {});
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
// stay, except those after the run's end, which it undid.
void Mirror::catch_up() {
  if (!address_) return;
  start(Retention{}, finished_step(run_.directory));
  finish(/*suspended=*/false);
}

void Mirror::fail() {
  if (!courier_) return;
  const auto limit = std::min(kWaitAfterFailure, Courier::Seconds(wait_.value_or(HUGE_VAL)));
  courier_->hurry(limit);
  courier_->has_ended(limit);
}

}  // namespace dshost::ckpt
