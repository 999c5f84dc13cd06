#include "host/gate/entrance.hpp"

#include <boost/asio/read.hpp>
#include <boost/asio/steady_timer.hpp>
#include <tuple>

namespace dshost::host::gate {
namespace {

constexpr std::chrono::seconds kTimeToShowKey{30};

// In the same time wherever they differ.
bool is_same_key(const std::string& shown, const std::string& key) {
  unsigned difference = 0;
  for (size_t i = 0; i < key.size(); ++i) difference |= static_cast<uint8_t>(shown[i] ^ key[i]);
  return difference == 0;
}

}  // namespace

Entrance::Entrance(asio::io_context& io, const Invitation& invitation) {
  const Placement& placement = invitation.topology.placement;
  pass_.port = placement.store_is_served ? 0 : placement.port;
  try {
    listen(io, invitation);
  } catch (const boost::system::system_error& error) {
    throw std::runtime_error("cannot listen for the other ranks on " + invitation.host + " port " +
                             std::to_string(pass_.port) + ": " + error.code().message());
  }
  for (Tcp::acceptor& listener : listeners_) {
    accept_all(listener, [this](Tcp::socket socket) { ask_for_key(std::move(socket)); });
  }
}

void Entrance::listen(asio::io_context& io, const Invitation& invitation) {
  for (Address address : resolve(io, invitation.host)) {
    // After a change of members, torchrun's store may be on another node than rank 0.
    if (invitation.topology.placement.store_is_served) {
      address = own_address_towards(io, address).value_or(address);
    }
    if (address.is_loopback() != invitation.is_loopback) continue;
    if (!try_listening(io, address)) continue;
    if (pass_.address.empty() && !address.is_unspecified()) pass_.address = address.to_string();
  }
  if (!listeners_.empty()) return;
  // The name does not lead from this node to itself: Debian's is 127.0.1.1 there, or a router
  // translates the address. Only the others know where they will arrive.
  if (invitation.is_loopback || !(try_listening(io, asio::ip::address_v6::any()) ||
                                  try_listening(io, asio::ip::address_v4::any()))) {
    throw boost::system::system_error(EADDRNOTAVAIL, boost::system::system_category());
  }
}

// False if this node has no such address.
bool Entrance::try_listening(asio::io_context& io, const Address& address) {
  const Tcp::endpoint endpoint(address, static_cast<uint16_t>(pass_.port));
  const auto is_there = [&](const Tcp::acceptor& one) { return one.local_endpoint() == endpoint; };
  if (std::ranges::any_of(listeners_, is_there)) return true;
  try {
    pass_.port = listeners_.emplace_back(listen_at(io, endpoint)).local_endpoint().port();
    return true;
  } catch (const boost::system::system_error& error) {
    const int cause = error.code().value();
    if (cause == EADDRINUSE || cause == EACCES) throw;
    return false;
  }
}

void Entrance::ask_for_key(Tcp::socket socket) {
  struct Caller {
    Tcp::socket socket;
    std::string shown;
    asio::steady_timer patience{socket.get_executor(), kTimeToShowKey};
  };
  const auto caller =
      std::make_shared<Caller>(Caller{std::move(socket), std::string(pass_.key.size(), ' ')});
  caller->patience.async_wait(
      [caller](ErrorCode ignored) { std::ignore = caller->socket.close(ignored); });
  asio::async_read(caller->socket, asio::buffer(caller->shown),
                   [this, caller](ErrorCode error, size_t /*size*/) {
                     caller->patience.cancel();
                     if (!error && handler_ && is_same_key(caller->shown, pass_.key)) {
                       handler_(std::move(caller->socket));
                     }
                   });
}

}  // namespace dshost::host::gate
