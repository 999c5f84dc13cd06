// The launchers of a job meet before any of them starts a rank.
#pragma once

#include "host/gate/entrance.hpp"

namespace dshost::host::gate {

struct Meeting {
  Names agents;
  Address own_address;  // by which the others reach this node
  Tcp::endpoint entrance;
  std::string key;
};

// For process 0. It throws, and has the others throw, unless all arrive in time and agree on the
// job's size.
Meeting hold_meeting(asio::io_context& io, Entrance& entrance, const Invitation& invitation);

// For the others, which may start first.
Meeting attend_meeting(asio::io_context& io, const Invitation& invitation);

}  // namespace dshost::host::gate
