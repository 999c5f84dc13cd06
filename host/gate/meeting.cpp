#include "host/gate/meeting.hpp"

#include <boost/asio/read_until.hpp>
#include <boost/asio/write.hpp>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "host/base/error.hpp"

namespace dshost::host::gate {
namespace {

using Clock = std::chrono::steady_clock;
using nlohmann::json;

constexpr size_t kLongestLine = size_t{64} << 20U;
constexpr std::chrono::seconds kTimeToConnect{5};
// Thousands of launchers may be looking at one file server.
constexpr std::chrono::milliseconds kLongestPause{500};

std::string describe_size(int processes, int ranks) {
  return std::to_string(processes) + (processes == 1 ? " process of " : " processes of ") +
         count_of(ranks, "rank");
}

// Process 0's list of who has arrived.
class Roll {
 public:
  Roll(const Invitation& invitation, std::string countersign)
      : topology_(invitation.topology),
        countersign_(std::move(countersign)),
        agents_{invitation.agent} {}

  bool is_settled() const {
    return !conflict_.empty() || std::ssize(present_) + 1 == topology_.placement.process_count;
  }

  void enter(Tcp::socket socket, const json& guest) {
    const int process = guest.at("process");
    const std::string own = describe_size(topology_.placement.process_count, topology_.ranks);
    if (const auto other = describe_size(guest.at("processes"), guest.at("ranks")); other != own) {
      conflict_ = "process 0 expects " + own + ", but process " + std::to_string(process) +
                  " expects " + other + "; give every node the same --nodes and --devices";
    }
    // The earlier one may have died and been started again.
    if (auto earlier = present_.extract(process)) {
      tell(earlier.mapped(),
           {{"conflict", "another process of this job is number " + std::to_string(process) +
                             " too; check --node-rank"}});
    }
    agents_.insert(guest.at("agent").get<std::string>());
    present_.emplace(process, std::move(socket));
  }

  // Tells all who are present, and returns what they heard.
  json announce() {
    json verdict{{"agents", agents_}};
    if (!conflict_.empty()) verdict = {{"conflict", conflict_}};
    if (!is_settled()) verdict = {{"absence", describe_absence()}};
    for (auto& [process, socket] : present_) tell(socket, verdict);
    return verdict;
  }

  // Processes on this node may have come by loopback, which is of no use to other nodes.
  Address own_address() const {
    for (const auto& [process, socket] : present_) {
      if (!own_address_of(socket).is_loopback()) return own_address_of(socket);
    }
    return asio::ip::address_v4::loopback();
  }

 private:
  void tell(Tcp::socket& socket, const json& verdict) const {
    ErrorCode gone;  // the ranks will miss it
    asio::write(socket, asio::buffer(countersign_ + verdict.dump() + "\n"), gone);
  }

  std::string describe_absence() const {
    Names ranks;
    for (int rank = topology_.ranks; rank < topology_.world_size(); ++rank) {
      if (!present_.contains(rank / topology_.ranks)) ranks.push_back(std::to_string(rank));
    }
    return (ranks.size() > 1 ? "ranks " : "rank ") + host::join(ranks, ", ") + " of " +
           std::to_string(topology_.world_size()) +
           " never arrived within --timeout; did every node start, with the same run directory on "
           "a file system that they share?";
  }

  Topology topology_;
  std::string countersign_;
  std::set<std::string> agents_;
  std::map<int, Tcp::socket> present_;
  std::string conflict_;
};

Names agents_or_throw(const json& verdict) {
  if (verdict.contains("conflict")) throw UsageError(verdict["conflict"].get<std::string>());
  if (verdict.contains("absence")) throw std::runtime_error(verdict["absence"].get<std::string>());
  Names agents = verdict.at("agents");
  std::erase(agents, "");
  return agents;
}

// Runs the operation that `start` begins on `socket`, for at most `limit`.
template <class Start>
ErrorCode within(asio::io_context& io, Clock::duration limit, Tcp::socket& socket,
                 const Start& start) {
  std::optional<ErrorCode> result;
  start([&result](ErrorCode error, auto... /*size*/) { result = error; });
  io.restart();
  io.run_for(limit);
  if (result) return *result;
  socket.close();
  io.run();
  return asio::error::timed_out;
}

// Nothing, with the `obstacle` set, if process 0 cannot be reached yet or the pass is an old one.
std::optional<Meeting> try_attending(asio::io_context& io, const Invitation& invitation,
                                     const Tcp::endpoint& entrance, const Pass& pass,
                                     std::string& obstacle) {
  const Topology& topology = invitation.topology;
  const json self{{"process", topology.placement.process},
                  {"processes", topology.placement.process_count},
                  {"ranks", topology.ranks},
                  {"agent", invitation.agent}};
  Tcp::socket socket(io);
  std::string line;
  ErrorCode error =
      within(io, kTimeToConnect, socket, [&](auto done) { socket.async_connect(entrance, done); });
  if (!error) asio::write(socket, asio::buffer(pass.key + self.dump() + "\n"), error);
  if (!error) {
    error = within(io, invitation.timeout + kTimeToConnect, socket, [&](auto done) {
      asio::async_read_until(socket, asio::dynamic_buffer(line, kLongestLine), '\n', done);
    });
  }
  if (error || !line.starts_with(pass.countersign)) {
    obstacle = entrance.address().to_string() + " port " + std::to_string(entrance.port()) + ": " +
               (error ? error.message() : "another program answers there");
    return std::nullopt;
  }
  return Meeting{.agents = agents_or_throw(json::parse(line.substr(pass.countersign.size()))),
                 .own_address = own_address_of(socket),
                 .entrance = entrance,
                 .key = pass.key};
}

}  // namespace

Meeting hold_meeting(asio::io_context& io, Entrance& entrance, const Invitation& invitation) {
  const auto roll = std::make_shared<Roll>(invitation, entrance.pass().countersign);
  entrance.admit_to([open_roll = std::weak_ptr(roll)](Tcp::socket socket) {
    const auto guest = std::make_shared<std::pair<Tcp::socket, std::string>>(std::move(socket), "");
    asio::async_read_until(guest->first, asio::dynamic_buffer(guest->second, kLongestLine), '\n',
                           [open_roll, guest](ErrorCode error, size_t /*size*/) {
                             const auto still_open = open_roll.lock();
                             if (error || !still_open) return;
                             still_open->enter(std::move(guest->first), json::parse(guest->second));
                           });
  });

  const auto file = pass_file(invitation.logs, invitation.topology.placement);
  write_pass(file, entrance.pass());
  const Clock::time_point deadline = Clock::now() + invitation.timeout;
  while (!roll->is_settled() && Clock::now() < deadline) io.run_one_until(deadline);
  std::error_code ignored;
  std::filesystem::remove(file, ignored);
  return {.agents = agents_or_throw(roll->announce()), .own_address = roll->own_address()};
}

Meeting attend_meeting(asio::io_context& io, const Invitation& invitation) {
  const auto file = pass_file(invitation.logs, invitation.topology.placement);
  const Clock::time_point deadline = Clock::now() + invitation.timeout;
  std::string obstacle = "it has not written its connection key to " + invitation.logs.string() +
                         "; did it start, with the same run directory on a file system that all "
                         "nodes share?";
  for (std::chrono::milliseconds pause{2};; pause = std::min(pause + pause / 2, kLongestPause)) {
    if (const std::optional<Pass> pass = read_pass(file)) {
      // The name may lead elsewhere from this node than from that one.
      for (const std::string& host : {pass->address, invitation.host}) {
        for (const Address& address : host.empty() ? std::vector<Address>() : resolve(io, host)) {
          const Tcp::endpoint entrance(address, static_cast<uint16_t>(pass->port));
          if (auto met = try_attending(io, invitation, entrance, *pass, obstacle)) return *met;
        }
      }
    }
    if (Clock::now() > deadline) {
      throw std::runtime_error("rank 0 never arrived within --timeout: " + obstacle);
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace dshost::host::gate
