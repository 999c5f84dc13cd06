// Prints how long the samplers take. It is no test, since the answer depends on the machine.
#include <dshost/data.h>

#include <chrono>
#include <cstdio>

#include "core/sampler/sampler.hpp"

namespace {

template <class Body>
double seconds_of(const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int main() {
  std::vector<int32_t> lengths(10'000'000);
  for (size_t i = 0; i < lengths.size(); ++i) {
    lengths[i] = static_cast<int32_t>(1 + dsh_mix(0, i) % 4000);
  }
  const double batching = seconds_of([&] {
    const auto sampler = dshost::make_sampler(
        {.shuffle = true, .batch_size = 256, .frames = 64'000}, {std::ssize(lengths), lengths});
    sampler->plan(0, 0);
  });
  std::printf("batching 10,000,000 samples by length: %.2f s\n", batching);

  constexpr int64_t kSteps = 100'000;
  const auto fixed = dshost::make_sampler({.shuffle = true, .batch_size = 64}, {3'000'000'000});
  const double planning = seconds_of([&] {
    for (int64_t step = 0; step < kSteps; ++step) fixed->plan(0, step * 64);
  });
  std::printf("planning a step of 64 out of 3,000,000,000 samples: %.1f us\n",
              planning / kSteps * 1e6);

  const std::vector<double> weights(lengths.begin(), lengths.end());
  const std::vector<dshost::NamedKeys> sources{{"a", {0, 9'000'000}},
                                               {"b", {9'000'000, 1'000'000}}};
  const auto drawn = dshost::make_sampler(
      {.shuffle = true, .batch_size = 64, .draws = {.mix = "a=1,b=1"}},
      {.samples = std::ssize(weights), .weights = weights, .sources = sources});
  const double drawing = seconds_of([&] {
    for (int64_t step = 0; step < kSteps; ++step) drawn->plan(0, step * 64);
  });
  std::printf("drawing a step of 64 out of 10,000,000 weighted samples in two sources: %.1f us\n",
              drawing / kSteps * 1e6);
}
