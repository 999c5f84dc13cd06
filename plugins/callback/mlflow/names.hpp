// Fits names and values to what MLflow accepts: one that it refuses would fail its whole batch.
#pragma once

#include <string>
#include <string_view>

namespace dshost::mlflow {

inline constexpr size_t kLongestKey = 250;

// The name itself, if MLflow takes it. Otherwise what it takes of it, and a hash of the whole.
std::string key_for(std::string_view name);

// A folder's name of ASCII letters, digits, '-' and '_', likewise.
std::string folder_for(std::string_view name);

// At most `bytes` of UTF-8 text, without splitting a character.
std::string_view cut_to(std::string_view text, size_t bytes);

}  // namespace dshost::mlflow
