// Continues several prompts at once, always with the likeliest token.
#pragma once

#include <algorithm>
#include <vector>

#include "network.hpp"

namespace llama {

using Tokens = std::vector<int64_t>;

// Returns each answer, without the token that stops it. Ranks that share the layers must run them
// equally often, so only one that `is_alone` ends before `most` tokens.
inline std::vector<Tokens> generate(Network& network, const dshost::Step& step,
                                    const std::vector<Tokens>& prompts, const Tokens& stops,
                                    int64_t most, bool is_alone) {
  const auto on_device = [&](const Tokens& values) {
    return at::tensor(values, at::kLong).to(network.device());
  };
  Tokens inputs;
  Tokens places;
  Tokens lengths;
  Tokens lasts;
  for (const Tokens& prompt : prompts) {
    inputs.insert(inputs.end(), prompt.begin(), prompt.end());
    for (int64_t i = 0; i < std::ssize(prompt); ++i) places.push_back(i);
    lengths.push_back(std::ssize(prompt));
    lasts.push_back(std::ssize(inputs) - 1);
  }
  const auto attention = std::make_shared<AttentionByDocument>(lengths, /*remembers=*/true);
  at::Tensor features = network.run(step, on_device(inputs), on_device(places), attention)
                            .features.index_select(0, on_device(lasts));
  const at::Tensor head = network.head().to(compute_type(features));

  std::vector<Tokens> answers(prompts.size());
  std::vector<bool> is_open(prompts.size(), true);
  for (int64_t added = 0;;) {
    const at::Tensor chosen = at::linear(features, head).argmax(1);
    const at::Tensor here = chosen.cpu();
    for (size_t i = 0; i < answers.size(); ++i) {
      const int64_t token = here.const_data_ptr<int64_t>()[i];
      if (std::ranges::find(stops, token) != stops.end()) is_open[i] = false;
      if (is_open[i]) answers[i].push_back(token);
    }
    const bool has_ended = std::ranges::none_of(is_open, std::identity());
    if (added + 1 == most || (is_alone && has_ended)) return answers;
    features = network.run(step, chosen, on_device(lengths) + added++, attention).features;
  }
}

}  // namespace llama
