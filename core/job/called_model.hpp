// What the core gives to libdshost-infer. The two ship together, so this is no ABI.
#pragma once

#include <dshost/infer.h>

#include <memory>
#include <span>
#include <vector>

#include "core/job/job.hpp"

struct dsh_outputs {
  virtual ~dsh_outputs() = default;
  std::vector<dsh_named_array> arrays;
};

namespace dshost {

// One instance of a packed model, for one thread at a time. Its job must outlive it.
class CalledModel {
 public:
  virtual ~CalledModel() = default;

  virtual std::unique_ptr<dsh_outputs> run(std::span<const dsh_named_array* const> inputs) = 0;
  virtual std::unique_ptr<dsh_outputs> run(std::span<const char* const> inputs,
                                           const uint64_t* lengths) = 0;

  // Another instance, which shares this one's parameters. This one may be running meanwhile.
  [[nodiscard]] virtual std::unique_ptr<CalledModel> replicate(const Job& job) const = 0;
};

// The job is `predict` on one rank, with the packed folder as its --init-from.
inline constexpr const char* kOpenModelName = "dshost_core_open_model";
using OpenModel = CalledModel*(const Job& job);

}  // namespace dshost
