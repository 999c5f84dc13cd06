// Prints, as JSON, the best GFLOP/s of one thread on a product of ROWS COLUMNS DEPTH.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <string>
#include <vector>

#include "plugins/accelerator/cpu/operators/onednn.hpp"

namespace {

template <class Multiply>
double best_rate(const cpu::Product& product, const Multiply& multiply) {
  using Clock = std::chrono::steady_clock;
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int round = 0; round < 300; ++round) {
    const auto start = Clock::now();
    multiply(product);
    best = std::min<decltype(best)>(best, Clock::now() - start);
  }
  return 2e-9 * static_cast<double>(product.rows * product.columns * product.depth) / best.count();
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) return 2;
  const int64_t rows = std::stol(arguments[1]);
  const int64_t columns = std::stol(arguments[2]);
  const int64_t depth = std::stol(arguments[3]);
  const std::vector<float> left(rows * depth, 0.3F);
  const std::vector<float> right(depth * columns, 0.7F);
  std::vector<float> result(rows * columns);
  const cpu::Product product{.rows = rows,
                             .columns = columns,
                             .depth = depth,
                             .left = {left.data(), depth, 1},
                             .right = {right.data(), columns, 1},
                             .result = {result.data(), columns, 1},
                             .scale = 1};
  alignas(64) static float scratch[cpu::kProductScratch];

  std::cout << R"({"oneDNN": )" << best_rate(product, cpu::multiply_by_onednn);
  for (const cpu::Kernels* kernels : cpu::runnable_kernels()) {
    std::cout << R"(, "dshost's )" << kernels->name << R"(": )"
              << best_rate(product, [&](const cpu::Product& p) { kernels->multiply(p, scratch); });
  }
  std::cout << "}\n";
}
