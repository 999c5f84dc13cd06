// Readers of the ways in which SLURM writes lists and times. Each throws std::invalid_argument.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace slurm {

inline constexpr size_t kMostNodes = 65536;

// Digits and nothing else.
uint32_t parse_number(std::string_view text);

// "n[01-02,07],login" is n01, n02, n07, login.
std::vector<std::string> expand_node_list(std::string_view text);

// "4(x2),3" is 4, 4, 3.
std::vector<uint32_t> expand_task_counts(std::string_view text);

// "2" is 2, and "a100:2,v100:1" is 3.
uint32_t count_gpus(std::string_view text);

// [[DAYS-]HOURS:]MINUTES:SECONDS, as squeue prints it; nothing for UNLIMITED and NOT_SET.
std::optional<std::chrono::seconds> parse_time(std::string_view text);

}  // namespace slurm
