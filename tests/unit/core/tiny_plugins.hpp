// The plugins of a TinyRun, written straight against the C tables.
#pragma once

#include <ATen/core/Tensor.h>
#include <dshost/strategy.h>

#include "core/job/job.hpp"
#include "tests/unit/core/tiny_run.hpp"

namespace dshost {

// All of them share it as their instance.
struct TinyHost : dsh_host {
  TinyRun* run;
  const Services* services;

  at::Tensor weight;
  at::Tensor values;
  dsh_slice slice;
  const dsh_slice* slices;
};

std::vector<JobPlugin> tiny_plugins(const TinyHost& host);

}  // namespace dshost
