#include "meeting.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

namespace cpu::shared_memory {
namespace {

struct Report {
  Segment::Address address;
  std::array<char, 240> trouble{};
};

template <class T>
std::vector<T> gather(const AllGather& all_gather, int ranks, T mine) {
  std::vector<T> all(ranks);
  all_gather(std::as_writable_bytes(std::span(all)), std::as_writable_bytes(std::span(&mine, 1)));
  return all;
}

// A rank that fails must still tell the others, who would otherwise wait for it.
template <class Step>
Report attempt(const Step& step) {
  Report report;
  try {
    step(report);
  } catch (const std::runtime_error& error) {
    std::string_view(error.what()).copy(report.trouble.data(), report.trouble.size() - 1);
  }
  return report;
}

std::string first_trouble(const std::vector<Report>& reports, const Members& members) {
  for (int rank = 0; rank < members.size(); ++rank) {
    const std::string trouble = reports[rank].trouble.data();
    if (!trouble.empty()) return members.name(rank) + " cannot share memory: " + trouble;
  }
  return {};
}

void open_channel(const Members& members, Channel::Seconds timeout, const AllGather& all_gather,
                  Outcome& outcome) {
  const int ranks = members.size();
  const size_t bytes = Board::bytes_for(ranks);
  std::optional<Segment> segment;
  const auto offers = gather(all_gather, ranks, attempt([&](Report& report) {
                               if (members.rank == 0)
                                 report.address = segment.emplace(Segment::create(bytes)).address();
                             }));
  outcome.hindrance = first_trouble(offers, members);
  if (!outcome.hindrance.empty()) return;

  std::unique_ptr<Channel> channel;
  const auto answers =
      gather(all_gather, ranks, attempt([&](Report& /*report*/) {
               if (!segment) segment.emplace(Segment::open(offers.front().address, bytes));
               channel = std::make_unique<Channel>(Board(std::move(*segment), members.rank, ranks),
                                                   members, timeout);
             }));
  outcome.hindrance = first_trouble(answers, members);
  if (!outcome.hindrance.empty()) return;
  channel->segment().close();
  outcome.channel = std::move(channel);
}

}  // namespace

Outcome meet(const Attendee& self, int rank, int ranks, Channel::Seconds timeout,
             const AllGather& all_gather) {
  Outcome outcome{.wish = self.wish, .one_node = true};
  Members members{.rank = rank};
  for (const Attendee& other : gather(all_gather, ranks, self)) {
    members.job_ranks.push_back(other.job_rank);
    outcome.wish = std::min(outcome.wish, other.wish);
    outcome.one_node = outcome.one_node && other.node == self.node;
  }
  if (outcome.wish == Wish::kNever) return outcome;

  if (!outcome.one_node) {
    outcome.hindrance = "the ranks are on several nodes";
  } else if (ranks > kMaxRanks) {
    outcome.hindrance = "at most " + std::to_string(kMaxRanks) + " ranks can share memory";
  } else {
    open_channel(members, timeout, all_gather, outcome);
  }
  return outcome;
}

}  // namespace cpu::shared_memory
