#include "core/step/readback.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>
#include <cstring>
#include <thread>

namespace dshost {
namespace {

// Asked not to block, LibTorch copies into pinned memory.
at::Tensor start_copy(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return tensor.to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/true);
}

bool happens_within(const c10::Event& event, double seconds) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  while (!event.query()) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (waited.count() > seconds) return false;
    waited < 1s ? std::this_thread::yield() : std::this_thread::sleep_for(1ms);
  }
  return true;
}

}  // namespace

Readback::Readback(const at::Tensor& numbers, const at::Tensor& metrics) {
  const at::Device device = numbers.device();
  if (device.is_cpu()) {
    read(numbers, metrics);
    return;
  }
  pinned_numbers_ = start_copy(numbers);
  pinned_metrics_ = start_copy(metrics);
  copied_.emplace(device.type());
  copied_->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

bool Readback::wait(std::optional<double> seconds) {
  if (!copied_) return true;
  if (seconds && !happens_within(*copied_, *seconds)) return false;
  copied_->synchronize();
  copied_.reset();
  read(pinned_numbers_, pinned_metrics_);
  return true;
}

void Readback::read(const at::Tensor& numbers, const at::Tensor& metrics) {
  std::memcpy(&numbers_, numbers.const_data_ptr(), sizeof numbers_);
  if (!metrics.defined()) return;
  const auto* first = metrics.const_data_ptr<double>();
  metrics_.assign(first, first + metrics.numel());
}

}  // namespace dshost
