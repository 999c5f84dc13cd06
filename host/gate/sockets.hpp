// What the gate asks of TCP.
#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace dshost::host::gate {

namespace asio = boost::asio;
using Address = asio::ip::address;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;
using SocketHandler = std::function<void(Tcp::socket)>;

// Empty if the name is unknown, or not known yet.
std::vector<Address> resolve(asio::io_context& io, const std::string& host);

// The address from which this node would reach `other`.
std::optional<Address> own_address_towards(asio::io_context& io, const Address& other);

// This end's address, as IPv4 if an IPv6 socket carries an IPv4 connection.
Address own_address_of(const Tcp::socket& socket);

// Throws boost::system::system_error.
Tcp::acceptor listen_at(asio::io_context& io, const Tcp::endpoint& endpoint);

// Until `listener` is closed.
void accept_all(Tcp::acceptor& listener, const SocketHandler& handler);

// Whether the other end is a process of this user on this node. Where the kernel does not tell
// whose a socket is, as in some sandboxes, being on this node is enough.
bool comes_from_own_user(const Tcp::socket& socket);

// Copies each one's bytes to the other, until either ends.
void join(Tcp::socket one, Tcp::socket other);

}  // namespace dshost::host::gate
