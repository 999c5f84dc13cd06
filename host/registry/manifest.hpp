// A plugin's manifest, checked. docs/abi.md lists the keys.
#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/job/declared_file.hpp"
#include "host/registry/elf_note.hpp"
#include "host/registry/option.hpp"

namespace dshost::host {

enum class Kind : uint8_t {
  kModel,
  kData,
  kStrategy,
  kAccelerator,
  kOptimizer,
  kSchedule,
  kCallback,
  kCore
};
inline constexpr std::array<std::string_view, 8> kKindNames{
    "model", "data", "strategy", "accelerator", "optimizer", "schedule", "callback", "core"};

inline std::string name_of(Kind kind) { return std::string(kKindNames[static_cast<size_t>(kind)]); }

// Every kind but the core's.
inline Names plugin_kinds() { return {kKindNames.begin(), kKindNames.end() - 1}; }

struct Manifest {
  ManifestNote note;
  std::string name;
  Kind kind = Kind::kCallback;
  std::string help;
  std::string version;
  std::map<std::string, std::vector<Assignment>> aliases;  // with the options that each implies
  std::vector<Option> options;
  std::vector<Assignment> defaults;
  Names optimizers;
  std::map<std::string, std::string> metrics;  // "min" or "max", by name without the split
  std::vector<DeclaredFile> files;
  std::string data;
  std::string opens;   // the suffix of the files that a model runs
  std::string device;  // the type of an accelerator's device; empty if it does not say
  std::string default_if_env;
  std::string differs_from_single;  // why a strategy does so on several ranks, if it does
  bool one_rank = false;
  bool cluster = false;
  bool routine = false;          // see dshost/routine.h
  bool environment = false;      // see dshost/environment.h
  bool takes_arguments = false;  // any further --model.NAME is a text for it to read
  bool monitors = false;         // its options `monitor` and `mode` follow the run's
  bool steers = false;           // it decides when a run ends, so a site may not set it

  // The prefix of its options: "model", "optim", "sched" or its name. The core's is empty.
  std::string scope() const;
  const Option* find_option(std::string_view option_name) const;
  // The option that a key such as "model.width" stands for, if it is one of its arguments.
  std::optional<Option> argument_for(const std::string& key) const;
  bool uses_gpus() const { return device == "cuda"; }
  std::string abi() const;
  std::string libtorch() const;  // "2.11.0", or empty if it uses none
};

inline constexpr const char* kNameRule = "up to 64 lower-case letters, digits, '-' and '_'";
// `also` holds further letters to allow.
bool is_plugin_name(std::string_view name, std::string_view also = "");
// A prefix of dshost's own options.
bool is_reserved_name(std::string_view name);

// Throws a UsageError that completes the sentence "FILE ...".
Manifest parse_manifest(const ManifestNote& note);

}  // namespace dshost::host
