// Where process 0 listens for the job's other processes. It drops a connection that does not begin
// with the key.
#pragma once

#include <list>

#include "host/gate/gate.hpp"
#include "host/gate/pass.hpp"
#include "host/gate/sockets.hpp"

namespace dshost::host::gate {

class Entrance {
 public:
  Entrance(asio::io_context& io, const Invitation& invitation);
  Entrance(const Entrance&) = delete;
  Entrance& operator=(const Entrance&) = delete;
  ~Entrance() = default;

  const Pass& pass() const { return pass_; }
  std::list<Tcp::acceptor>& listeners() { return listeners_; }
  // Who gets the connections that have shown the key, from now on.
  void admit_to(SocketHandler handler) { handler_ = std::move(handler); }

 private:
  void listen(asio::io_context& io, const Invitation& invitation);
  bool try_listening(asio::io_context& io, const Address& address);
  void ask_for_key(Tcp::socket socket);

  Pass pass_;
  std::list<Tcp::acceptor> listeners_;
  SocketHandler handler_;
};

}  // namespace dshost::host::gate
