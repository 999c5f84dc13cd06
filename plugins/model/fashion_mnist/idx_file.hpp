// The IDX files of MNIST and its relatives, gzipped or not.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace fashion_mnist {

inline constexpr int64_t kSide = 28;
inline constexpr int64_t kPixels = kSide * kSide;
inline constexpr int64_t kClasses = 10;

struct Examples {
  std::vector<uint8_t> pixels;
  std::vector<uint8_t> labels;
  std::vector<std::filesystem::path> files;
};

// `stem` is "train" or "t10k". Throws, naming the file and the fault.
Examples read_examples(const std::filesystem::path& directory, const std::string& stem);

}  // namespace fashion_mnist
