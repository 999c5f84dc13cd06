#include <algorithm>
#include <cmath>
#include <limits>

#include "core/media/encode.hpp"

namespace dshost::media {
namespace {

constexpr size_t kBuckets = 64;

// Arithmetic finds the bucket but for rounding; the edges, which readers will go by, decide.
size_t bucket_of(double value, const std::vector<double>& edges, double buckets_per_half) {
  const size_t last = edges.size() - 2;
  const double estimate = (value / 2 - edges.front() / 2) * buckets_per_half;
  size_t bucket = estimate < static_cast<double>(last) ? static_cast<size_t>(estimate) : last;
  while (value < edges[bucket]) --bucket;
  while (bucket < last && value >= edges[bucket + 1]) ++bucket;
  return bucket;
}

template <class Number>
Histogram histogram_of(std::span<const Number> values) {
  Histogram histogram;
  double least = std::numeric_limits<double>::infinity();
  double greatest = -least;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    least = std::min(least, value);
    greatest = std::max(greatest, value);
    ++histogram.count;
    histogram.sum += value;
    histogram.sum_of_squares += value * value;
  }
  histogram.non_finite = std::ssize(values) - histogram.count;
  if (histogram.count == 0) return histogram;

  histogram.counts.resize(least < greatest ? kBuckets : 1);
  const auto buckets = static_cast<double>(histogram.counts.size());
  for (size_t i = 0; i <= histogram.counts.size(); ++i) {
    histogram.edges.push_back(std::lerp(least, greatest, static_cast<double>(i) / buckets));
  }
  // In halves, since the whole range may exceed the greatest double.
  const double buckets_per_half = buckets / (greatest / 2 - least / 2);
  for (const double value : values) {
    if (std::isfinite(value))
      ++histogram.counts[bucket_of(value, histogram.edges, buckets_per_half)];
  }
  return histogram;
}

}  // namespace

Item encode_histogram(const Array& values) {
  return {.kind = DSH_MEDIA_HISTOGRAM,
          .histogram = values.visit([](auto numbers) { return histogram_of(numbers); })};
}

}  // namespace dshost::media
