#include "host/rendezvous.hpp"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <memory>

#include "host/error.hpp"

namespace dshost::host {
namespace {

constexpr const char* kLoopback = "127.0.0.1";

// By its spelling alone. A node's own name often resolves to 127.0.1.1 there, and only there.
bool is_loopback(const std::string& host) {
  in_addr v4{};
  in6_addr v6{};
  if (::inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  return ::inet_pton(AF_INET6, host.c_str(), &v6) == 1 && IN6_IS_ADDR_LOOPBACK(&v6);
}

// Empty, with errno set, on failure.
Descriptor try_listening(const std::string& address, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    errno = EAFNOSUPPORT;
    return {};
  }
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);
  Descriptor socket(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!socket) return {};
  const int on = 1;
  const int off = 0;
  // A requeued job returns to its port while the old connections still linger.
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  if (found->ai_family == AF_INET6) {
    ::setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  }
  if (::bind(socket.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    return {};
  }
  return socket;
}

Descriptor listen_everywhere(int port) {
  Descriptor socket = try_listening("::", port);
  return socket || errno == EADDRINUSE ? std::move(socket) : try_listening("0.0.0.0", port);
}

int port_of(const Descriptor& socket) {
  sockaddr_in address{};
  socklen_t size = sizeof(address);
  if (::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    throw_errno("getsockname");
  }
  return ntohs(address.sin_port);
}

}  // namespace

Rendezvous open_rendezvous(const Topology& topology) {
  const Placement& placement = topology.placement;
  Rendezvous rendezvous{.host = placement.host, .port = placement.port};
  if (!is_loopback(placement.host) &&
      (placement.is_single_node() || placement.host == "localhost")) {
    rendezvous.host = kLoopback;
  }
  rendezvous.is_loopback = is_loopback(rendezvous.host);
  if (topology.world_size() == 1 || placement.process != 0 || placement.store_is_served)
    return rendezvous;

  rendezvous.listener = rendezvous.is_loopback ? try_listening(rendezvous.host, rendezvous.port)
                                               : listen_everywhere(rendezvous.port);
  if (!rendezvous.listener) {
    const std::string cause = errno_text();
    throw std::runtime_error("cannot listen for the other ranks on " + rendezvous.host + " port " +
                             std::to_string(rendezvous.port) + ": " + cause);
  }
  if (rendezvous.port == 0) rendezvous.port = port_of(rendezvous.listener);
  return rendezvous;
}

}  // namespace dshost::host
