#include "host/gate/sockets.hpp"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>

#include <array>
#include <boost/asio/ip/udp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <cstring>
#include <memory>
#include <tuple>

#include "host/base/descriptor.hpp"

namespace dshost::host::gate {
namespace {

void copy_address(const Address& address, void* target) {
  const auto copy = [target](const auto& bytes) { std::memcpy(target, &bytes, sizeof(bytes)); };
  address.is_v4() ? copy(address.to_v4().to_bytes()) : copy(address.to_v6().to_bytes());
}

// The user of this node's socket that is connected from `from` to `to`.
std::optional<uid_t> owner_of(const Tcp::endpoint& from, const Tcp::endpoint& to) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } question{};
  question.header = {.nlmsg_len = sizeof(question),
                     .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                     .nlmsg_flags = NLM_F_REQUEST};
  question.body = {.sdiag_family = static_cast<uint8_t>(from.protocol().family()),
                   .sdiag_protocol = IPPROTO_TCP,
                   .id = {.idiag_sport = htons(from.port()),
                          .idiag_dport = htons(to.port()),
                          .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
  copy_address(from.address(), &question.body.id.idiag_src);
  copy_address(to.address(), &question.body.id.idiag_dst);

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer{};
  const Descriptor kernel(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!kernel || ::send(kernel.get(), &question, sizeof(question), 0) < 0 ||
      ::recv(kernel.get(), &answer, sizeof(answer), MSG_DONTWAIT) != sizeof(answer) ||
      answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY ||
      answer.body.idiag_state == TCP_LISTEN ||  // the kernel's answer where no connection fits
      answer.body.idiag_inode == 0) {           // a closed socket counts as root's
    return std::nullopt;
  }
  return answer.body.idiag_uid;
}

struct Link : std::enable_shared_from_this<Link> {
  Link(Tcp::socket one, Tcp::socket other) : ends{std::move(one), std::move(other)} {}

  void copy_from(size_t side) {
    ends.at(side).async_read_some(asio::buffer(buffers.at(side)),
                                  [self = shared_from_this(), side](ErrorCode error, size_t size) {
                                    error ? self->close() : self->pass_on(side, size);
                                  });
  }

  void pass_on(size_t side, size_t size) {
    asio::async_write(ends.at(1 - side), asio::buffer(buffers.at(side), size),
                      [self = shared_from_this(), side](ErrorCode error, size_t /*size*/) {
                        error ? self->close() : self->copy_from(side);
                      });
  }

  void close() {
    ErrorCode ignored;
    for (Tcp::socket& end : ends) std::ignore = end.close(ignored);
  }

  std::array<Tcp::socket, 2> ends;
  std::array<std::array<char, 8192>, 2> buffers{};
};

}  // namespace

std::vector<Address> resolve(asio::io_context& io, const std::string& host) {
  ErrorCode unknown;
  std::vector<Address> addresses;
  for (const auto& entry :
       Tcp::resolver(io).resolve(host, "0", Tcp::resolver::numeric_service, unknown)) {
    const Address address = entry.endpoint().address();
    if (std::ranges::find(addresses, address) == addresses.end()) addresses.push_back(address);
  }
  return addresses;
}

std::optional<Address> own_address_towards(asio::io_context& io, const Address& other) {
  // Connecting a datagram socket only picks a route. Nothing is sent.
  asio::ip::udp::socket probe(io);
  ErrorCode error;
  if (probe.connect({other, 9}, error)) return std::nullopt;
  return probe.local_endpoint().address();
}

Address own_address_of(const Tcp::socket& socket) {
  Address address = socket.local_endpoint().address();
  if (address.is_v4() || !address.to_v6().is_v4_mapped()) return address;
  return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6());
}

Tcp::acceptor listen_at(asio::io_context& io, const Tcp::endpoint& endpoint) {
  Tcp::acceptor listener(io, endpoint.protocol());
  // A requeued job returns to its port while the old connections still linger.
  listener.set_option(Tcp::acceptor::reuse_address(true));
  if (endpoint.address().is_v6()) listener.set_option(asio::ip::v6_only(false));
  listener.bind(endpoint);
  listener.listen();
  return listener;
}

void accept_all(Tcp::acceptor& listener, const SocketHandler& handler) {
  listener.async_accept([&listener, handler](ErrorCode error, Tcp::socket socket) {
    if (error == asio::error::operation_aborted) return;
    if (!error) {
      accept_all(listener, handler);
      return handler(std::move(socket));
    }
    // Out of descriptors, most likely, which does not pass at once.
    const auto pause = std::make_shared<asio::steady_timer>(listener.get_executor(),
                                                            std::chrono::milliseconds(100));
    pause->async_wait([&listener, handler, pause](ErrorCode) { accept_all(listener, handler); });
  });
}

bool comes_from_own_user(const Tcp::socket& socket) {
  ErrorCode gone;
  const Tcp::endpoint ours = socket.local_endpoint();
  const Tcp::endpoint theirs = socket.remote_endpoint(gone);
  if (gone) return false;
  if (const std::optional<uid_t> user = owner_of(ours, theirs)) {
    return owner_of(theirs, ours) == user;
  }
  // The socket may be unknown only because it was reset meanwhile.
  socket.remote_endpoint(gone);
  return !gone && (theirs.address() == ours.address() || theirs.address().is_loopback());
}

void join(Tcp::socket one, Tcp::socket other) {
  const auto link = std::make_shared<Link>(std::move(one), std::move(other));
  for (const size_t side : {0U, 1U}) {
    ErrorCode ignored;
    std::ignore = link->ends.at(side).set_option(Tcp::no_delay(true), ignored);
    link->copy_from(side);
  }
}

}  // namespace dshost::host::gate
