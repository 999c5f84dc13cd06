// Rank 0's line to the program that runs the search. docs/reference/search.md gives the protocol.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>

namespace dshost::tune {

enum class Verdict : uint8_t { kContinue, kStop, kUnanswered };

class Driver {
 public:
  // The socket is inherited, and stays open for the ranks of a --max-restarts.
  explicit Driver(int socket);

  // Sends one line and waits for the answer about `step`, until the driver goes or `give_up`.
  Verdict ask(const std::string& line, int64_t step, const std::function<bool()>& give_up);

  [[nodiscard]] bool is_gone() const;

 private:
  [[nodiscard]] bool send(const std::string& text) const;
  bool receive();

  int socket_;
  std::string received_;
};

// Calls `on_loss`, on the thread returned, once the driver is gone. If that thread has not been
// stopped `linger` later, the run is stuck with nobody left to end it, and this process is killed.
std::jthread watch(const Driver& driver, std::chrono::duration<double> linger,
                   std::function<void()> on_loss);

}  // namespace dshost::tune
