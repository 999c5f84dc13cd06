// The socket on which rank 0 serves the store. c10d admits whoever connects, so the socket is on
// loopback, and has the kernel drop every connection but those that the gate makes.
#pragma once

#include <deque>

#include "host/base/descriptor.hpp"
#include "host/gate/sockets.hpp"

namespace dshost::host::gate {

class StoreSocket {
 public:
  // Throws boost::system::system_error if the port is taken.
  StoreSocket(asio::io_context& io, uint16_t port);

  // A copy for rank 0.
  Descriptor duplicate();
  // It waits while the socket's queue is full. Throws boost::system::system_error.
  Tcp::socket connect();
  // From any thread: ends such a wait.
  void shut_down();

 private:
  void admit_recent_ports();

  Tcp::acceptor listener_;
  std::deque<uint16_t> recent_ports_;
};

}  // namespace dshost::host::gate
