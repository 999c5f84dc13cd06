#include "core/run/generators.hpp"

#include <ATen/Context.h>
#include <dshost/data.h>

#include <mutex>

namespace dshost {
namespace {

template <class Visit>
void for_each_generator(at::Device device, const Visit& visit) {
  std::vector<at::Device> devices{at::kCPU};
  if (!device.is_cpu()) devices.push_back(device);
  for (size_t i = 0; i < devices.size(); ++i) {
    at::Generator generator = at::globalContext().defaultGenerator(devices[i]);
    const std::scoped_lock lock(generator.mutex());
    visit(generator, i);
  }
}

}  // namespace

uint64_t derive_seed(uint64_t seed, SeedUse use, int64_t first, int64_t second) {
  const uint64_t stream = dsh_mix(seed, static_cast<uint64_t>(use));
  return dsh_mix(dsh_mix(stream, static_cast<uint64_t>(first)), static_cast<uint64_t>(second));
}

void seed_generators(at::Device device, uint64_t seed) {
  for_each_generator(device,
                     [&](at::Generator& generator, size_t) { generator.set_current_seed(seed); });
}

std::vector<at::Tensor> generator_states(at::Device device) {
  std::vector<at::Tensor> states;
  for_each_generator(
      device, [&](at::Generator& generator, size_t) { states.push_back(generator.get_state()); });
  return states;
}

void set_generator_states(at::Device device, const std::vector<at::Tensor>& states) {
  for_each_generator(
      device, [&](at::Generator& generator, size_t i) { generator.set_state(states.at(i)); });
}

}  // namespace dshost
