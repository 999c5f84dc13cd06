#include "route.hpp"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <stdexcept>

namespace cpu {

std::string own_address_towards(const std::string& host) {
  const addrinfo wanted{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), "9", &wanted, &found); error != 0) {
    throw std::runtime_error("cannot resolve '" + host + "': " + gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> addresses(found, freeaddrinfo);

  // Connecting a datagram socket only picks a route. Nothing is sent.
  for (; found != nullptr; found = found->ai_next) {
    sockaddr_storage storage{};
    auto* own = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof storage;
    std::array<char, NI_MAXHOST> text{};
    const int probe = socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe < 0) continue;
    const bool routed =
        connect(probe, found->ai_addr, found->ai_addrlen) == 0 &&
        getsockname(probe, own, &size) == 0 &&
        getnameinfo(own, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0;
    close(probe);
    if (routed) return text.data();
  }
  throw std::runtime_error("there is no route to '" + host + "'");
}

}  // namespace cpu
