// The words by which an error points to samples.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/data/batch.hpp"

namespace dshost {

// "a, b and c", without those that are empty.
std::string enumerate(std::vector<std::string> items);

// "4 (train.csv, line 5)", or "4" if the name is empty.
std::string with_name(int64_t key, std::string name);

// "the samples 4, 8 and 15". A long list is cut short.
std::string list_samples(std::span<const int64_t> keys);

// A sentence that lists the batch's samples, with their names if they are few.
std::string describe_batch(const Batch& batch, int32_t split);

// The error's text with a further line, ahead of any backtrace from LibTorch.
std::string with_note(std::string error, const std::string& note);

}  // namespace dshost
