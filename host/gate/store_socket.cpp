#include "host/gate/store_socket.hpp"

#include <fcntl.h>
#include <linux/filter.h>

#include "host/base/error.hpp"

namespace dshost::host::gate {
namespace {

// Not 127.0.0.1, where the gate may have the same port.
constexpr const char* kAddress = "127.77.0.1";

// The end of one handshake may still be on its way when the next begins.
constexpr size_t kRecentPorts = 8;

}  // namespace

StoreSocket::StoreSocket(asio::io_context& io, uint16_t port) : listener_(io, Tcp::v4()) {
  admit_recent_ports();
  listener_.bind({asio::ip::make_address(kAddress), port});
  listener_.listen();
  ::fcntl(listener_.native_handle(), F_SETFD, FD_CLOEXEC);
}

Descriptor StoreSocket::duplicate() {
  Descriptor copy(::fcntl(listener_.native_handle(), F_DUPFD_CLOEXEC, 0));
  if (!copy) throw_errno("cannot copy the rendezvous store's socket");
  return copy;
}

Tcp::socket StoreSocket::connect() {
  Tcp::socket socket(listener_.get_executor(), {asio::ip::address_v4::loopback(), 0});
  recent_ports_.push_back(socket.local_endpoint().port());
  if (recent_ports_.size() > kRecentPorts) recent_ports_.pop_front();
  admit_recent_ports();
  socket.connect(listener_.local_endpoint());
  return socket;
}

void StoreSocket::shut_down() { ::shutdown(listener_.native_handle(), SHUT_RDWR); }

// An accepted connection keeps the filter that let it in.
void StoreSocket::admit_recent_ports() {
  constexpr auto kSourceAddress = static_cast<uint32_t>(SKF_NET_OFF + 12);
  constexpr uint32_t kSourcePort = 0;
  constexpr sock_filter kDrop = BPF_STMT(BPF_RET | BPF_K, 0);
  constexpr sock_filter kKeep = BPF_STMT(BPF_RET | BPF_K, UINT32_MAX);
  std::vector<sock_filter> code{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, kSourceAddress),
                                BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, INADDR_LOOPBACK, 1, 0), kDrop,
                                BPF_STMT(BPF_LD | BPF_H | BPF_ABS, kSourcePort)};
  for (const uint16_t port : recent_ports_) {
    code.insert(code.end(), {BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, port, 0, 1), kKeep});
  }
  code.push_back(kDrop);
  const sock_fprog filter{.len = static_cast<uint16_t>(code.size()), .filter = code.data()};
  // Some sandboxes have no filters. The store is then open to this node, and still to no other.
  ::setsockopt(listener_.native_handle(), SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter));
}

}  // namespace dshost::host::gate
