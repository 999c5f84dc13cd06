#include "driver.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <condition_variable>
#include <csignal>
#include <dshost/sdk/host.hpp>
#include <mutex>
#include <sstream>

namespace dshost::tune {
namespace {

constexpr std::chrono::milliseconds kLookEvery{100};
constexpr size_t kLongestAnswer = 64;

std::pair<Verdict, int64_t> parse_answer(const std::string& line) {
  std::istringstream words(line);
  std::string word;
  int64_t step = 0;
  if (!(words >> word >> step) || (word != "continue" && word != "stop")) {
    throw std::runtime_error("the driver answered '" + line.substr(0, kLongestAnswer) +
                             "', not 'continue STEP' or 'stop STEP'");
  }
  return {word == "stop" ? Verdict::kStop : Verdict::kContinue, step};
}

}  // namespace

Driver::Driver(int socket) : socket_(socket) {
  int type = 0;
  socklen_t size = sizeof type;
  if (::getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &size) != 0 || type != SOCK_STREAM) {
    throw UsageError("--tune.socket: descriptor " + std::to_string(socket) +
                     " is not an inherited stream socket; run the search with dshost-tune");
  }
  ::fcntl(socket, F_SETFD, FD_CLOEXEC);
}

Verdict Driver::ask(const std::string& line, int64_t step, const std::function<bool()>& give_up) {
  if (!send(line + "\n")) return Verdict::kUnanswered;
  while (true) {
    const size_t end = received_.find('\n');
    if (end != std::string::npos || received_.size() > kLongestAnswer) {
      const auto [verdict, about] = parse_answer(received_.substr(0, end));
      received_.erase(0, end == std::string::npos ? end : end + 1);
      // Any other was meant for a question that was given up, or for a rank that has died.
      if (about == step) return verdict;
      continue;
    }
    pollfd wanted{.fd = socket_, .events = POLLIN};
    const bool readable = ::poll(&wanted, 1, kLookEvery.count()) > 0;
    if (readable ? !receive() : give_up()) return Verdict::kUnanswered;
  }
}

bool Driver::is_gone() const {
  pollfd wanted{.fd = socket_, .events = POLLRDHUP};
  return ::poll(&wanted, 1, 0) > 0;
}

bool Driver::send(const std::string& text) const {
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t sent = ::send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) rest.remove_prefix(static_cast<size_t>(sent));
  }
  return true;
}

bool Driver::receive() {
  std::array<char, kLongestAnswer> bytes{};
  const ssize_t count = ::recv(socket_, bytes.data(), bytes.size(), 0);
  if (count <= 0) return count < 0 && errno == EINTR;
  received_.append(bytes.data(), static_cast<size_t>(count));
  return true;
}

std::jthread watch(const Driver& driver, std::chrono::duration<double> linger,
                   std::function<void()> on_loss) {
  return std::jthread([&driver, linger, on_loss = std::move(on_loss)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any alarm;
    const auto is_stopped_within = [&](auto time) {
      return alarm.wait_for(lock, stop, time, [&] { return stop.stop_requested(); });
    };
    while (!driver.is_gone()) {
      if (is_stopped_within(kLookEvery)) return;
    }
    on_loss();
    if (!is_stopped_within(linger)) std::raise(SIGKILL);
  });
}

}  // namespace dshost::tune
