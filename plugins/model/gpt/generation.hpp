// Continues prompts, a token at a time.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "network.hpp"

namespace gpt {

struct Sampling {
  double temperature;  // 0 takes the likeliest token
  int64_t top_k;       // 0 keeps every token
  int64_t choices;     // only tokens below this are drawn
};

// Inverts each row's distribution at its draw from [0, 1), so no generator is shared between rows.
inline at::Tensor choose(const at::Tensor& logits, const at::Tensor& draws,
                         const Sampling& sampling) {
  at::Tensor scores = logits.narrow(1, 0, sampling.choices).to(at::kDouble);
  if (sampling.temperature == 0) return scores.argmax(1, /*keepdim=*/true);
  if (sampling.top_k > 0 && sampling.top_k < sampling.choices) {
    const at::Tensor least = std::get<0>(scores.topk(sampling.top_k)).narrow(1, -1, 1);
    scores = scores.masked_fill(scores < least, -std::numeric_limits<double>::infinity());
  }
  const at::Tensor below =
      ((scores - scores.amax(1, /*keepdim=*/true)) / sampling.temperature).exp().cumsum(1);
  return (below <= draws * below.narrow(1, -1, 1)).sum(1, /*keepdim=*/true);
}

// Returns a new token for each of `draws`. No row stops early: a strategy that shards the blocks
// needs every rank to run them equally often.
inline at::Tensor generate(Network& network, const dshost::Step& step, const at::Tensor& prompts,
                           const at::Tensor& draws, const Sampling& sampling) {
  const Shape& shape = network.shape();
  std::vector<Cache> caches(shape.layers);
  at::Tensor tokens = prompts;
  for (int64_t i = 0; i < draws.size(1); ++i) {
    // Positions are absolute, so once the window slides nothing in the caches is right any more.
    const bool afresh = i == 0 || tokens.size(1) > shape.context;
    if (afresh) std::ranges::fill(caches, Cache{});
    const int64_t unseen = afresh ? std::min(tokens.size(1), shape.context) : 1;
    const at::Tensor logits = network.logits(step, tokens.narrow(1, -unseen, unseen), caches);
    tokens = at::cat({tokens, choose(logits, draws.narrow(1, i, 1), sampling)}, 1);
  }
  return tokens.narrow(1, prompts.size(1), draws.size(1));
}

}  // namespace gpt
