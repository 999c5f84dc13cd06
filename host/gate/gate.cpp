#include "host/gate/gate.hpp"

#include <sys/resource.h>

#include <boost/asio/write.hpp>
#include <thread>

#include "host/base/log.hpp"
#include "host/gate/meeting.hpp"
#include "host/gate/store_socket.hpp"

namespace dshost::host::gate {
namespace {

// Process 0 holds two descriptors for each connection of each rank of the job.
void allow_most_descriptors() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

struct Gate::State {
  // Rank 0 looks for its own store at the port that the store's socket has, so the door needs it
  // too.
  void open_door_and_store() {
    for (int tries_left = 10; !store; --tries_left) {
      door = listen_at(io, {meeting.own_address, 0});
      try {
        store.emplace(io, door.local_endpoint().port());
      } catch (const boost::system::system_error&) {
        if (tries_left == 0) throw;
      }
    }
  }

  void lead_to_store(Tcp::socket socket) { join(std::move(socket), store->connect()); }

  void lead_to_entrance(Tcp::socket socket) {
    const auto ends = std::make_shared<std::pair<Tcp::socket, Tcp::socket>>(std::move(socket), io);
    ends->second.async_connect(meeting.entrance, [this, ends](ErrorCode error) {
      if (!error) asio::write(ends->second, asio::buffer(meeting.key), error);
      if (!error) join(std::move(ends->first), std::move(ends->second));
    });
  }

  void relay() {
    while (!io.stopped()) {
      try {
        io.run();
      } catch (const std::exception& error) {
        // That connection alone is lost, and its rank will try again or fail.
        if (io.stopped()) return;
        report(DSH_LOG_WARNING,
               std::string("cannot connect a rank to the rendezvous store: ") + error.what());
      }
    }
  }

  asio::io_context io;
  std::optional<Entrance> entrance;  // like the store, only in process 0
  std::optional<StoreSocket> store;
  Tcp::acceptor door{io};
  Meeting meeting;
  std::jthread thread;
};

Gate::Gate(const Invitation& invitation) : state_(std::make_unique<State>()) {
  State& state = *state_;
  if (invitation.topology.placement.process == 0) {
    allow_most_descriptors();
    state.meeting =
        hold_meeting(state.io, state.entrance.emplace(state.io, invitation), invitation);
    state.open_door_and_store();
    state.entrance->admit_to([&state](Tcp::socket rank) { state.lead_to_store(std::move(rank)); });
  } else {
    state.meeting = attend_meeting(state.io, invitation);
    state.door = listen_at(state.io, {state.meeting.own_address, 0});
  }
  accept_all(state.door, [&state](Tcp::socket rank) {
    if (!comes_from_own_user(rank)) return;
    state.store ? state.lead_to_store(std::move(rank)) : state.lead_to_entrance(std::move(rank));
  });
}

Gate::~Gate() {
  state_->io.stop();
  if (state_->store) state_->store->shut_down();
}

const Names& Gate::agents() const { return state_->meeting.agents; }

std::string Gate::door_address() const { return state_->meeting.own_address.to_string(); }

int Gate::door_port() const { return state_->door.local_endpoint().port(); }

Descriptor Gate::store_socket() {
  return state_->store ? state_->store->duplicate() : Descriptor();
}

void Gate::start_relaying() {
  state_->io.restart();
  state_->thread = std::jthread([state = state_.get()] { state->relay(); });
}

// Behind Asio's back, since the rank shares its epoll set with the launcher.
void Gate::close_in_rank() {
  ::close(state_->door.native_handle());
  if (!state_->entrance) return;
  for (Tcp::acceptor& listener : state_->entrance->listeners()) ::close(listener.native_handle());
}

}  // namespace dshost::host::gate
