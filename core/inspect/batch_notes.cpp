#include "core/inspect/batch_notes.hpp"

#include <ATen/ops/stack.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <cmath>
#include <limits>

namespace dshost {
namespace {

at::Tensor norms_of(const BatchNote& note) {
  return note.norms.empty() ? at::Tensor() : at::stack(note.norms).to(at::kCPU, at::kDouble);
}

// As bits, since NaN must equal itself.
std::vector<uint64_t> results_of(const BatchNotes& notes) {
  std::vector<uint64_t> bits;
  for (const BatchNote& note : notes) {
    bits.push_back(std::bit_cast<uint64_t>(note.loss.read()));
    const at::Tensor norms = norms_of(note);
    for (int64_t i = 0; norms.defined() && i < norms.numel(); ++i) {
      bits.push_back(std::bit_cast<uint64_t>(norms.const_data_ptr<double>()[i]));
    }
  }
  return bits;
}

double badness_of(const BatchNote& note) {
  if (note.weight.read() == 0) return 0;
  const double norm = gradient_norm(note);
  const bool is_finite = std::isfinite(norm) && std::isfinite(note.loss.read());
  return is_finite ? norm / note.weight.read() : std::numeric_limits<double>::infinity();
}

}  // namespace

double gradient_norm(const BatchNote& note) {
  return note.norms.empty() ? 0 : norms_of(note).norm().item<double>();
}

std::string describe_this_rank(const Ranks& ranks) {
  std::array<char, HOST_NAME_MAX + 1> node{};
  ::gethostname(node.data(), HOST_NAME_MAX);
  return "rank " + std::to_string(ranks.rank()) + " on " + node.data();
}

std::string ranks_that_differ(const BatchNotes& first, const BatchNotes& second,
                              const Ranks& ranks) {
  const bool is_same = results_of(first) == results_of(second);
  return enumerate(ranks.gather(is_same ? "" : describe_this_rank(ranks)));
}

std::string worst_samples(const BatchNotes& notes, const Ranks& ranks) {
  std::vector<double> badness(ranks.size(), 0);
  std::span<const int64_t> keys;
  if (const auto worst = std::ranges::max_element(notes, {}, badness_of); worst != notes.end()) {
    badness[ranks.rank()] = badness_of(*worst);
    keys = worst->keys;
  }
  ranks.sum(badness);
  return ranks.gather(list_samples(keys))[std::ranges::max_element(badness) - badness.begin()];
}

}  // namespace dshost
