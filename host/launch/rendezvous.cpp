#include "host/launch/rendezvous.hpp"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "host/base/error.hpp"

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

Rendezvous listen_on_loopback(const Names& agents) {
  Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  if (!socket || ::bind(socket.get(), generic, size) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0 || ::getsockname(socket.get(), generic, &size) != 0) {
    throw_errno("cannot listen for the other ranks on loopback");
  }
  return {.host = kLoopback,
          .port = ntohs(address.sin_port),
          .is_loopback = true,
          .listener = std::move(socket),
          .agents = agents};
}

}  // namespace

std::string meeting_host(const Placement& placement) {
  const bool stays_on_node = placement.is_single_node() || placement.host == "localhost";
  return stays_on_node && !is_loopback(placement.host) ? kLoopback : placement.host;
}

Rendezvous open_rendezvous(const Plan& plan, const std::filesystem::path& logs,
                           const std::optional<std::string>& agent) {
  const Topology& topology = plan.topology;
  Names agents = agent ? Names{*agent} : Names{};
  if (topology.world_size() == 1) return {.host = kLoopback, .is_loopback = true, .agents = agents};
  if (topology.placement.process_count == 1) return listen_on_loopback(agents);

  const std::string host = meeting_host(topology.placement);
  auto gate = std::make_unique<gate::Gate>(gate::Invitation{
      .topology = topology,
      .host = host,
      .is_loopback = is_loopback(host),
      .logs = logs,
      .agent = agent.value_or(""),
      .timeout = std::chrono::ceil<std::chrono::steady_clock::duration>(plan.timeout())});
  agents = gate->agents();
  return {.host = gate->door_address(),
          .port = gate->door_port(),
          .is_loopback = is_loopback(host),
          .listener = gate->store_socket(),
          .gate = std::move(gate),
          .agents = agents};
}

}  // namespace dshost::host
