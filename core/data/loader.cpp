#include "core/data/loader.hpp"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace dshost {

Loader::Loader(DataSource& data, int32_t split, bool load_fillers, const NamedKeys* only)
    : data_(&data),
      split_(split),
      source_(only != nullptr ? only->name.c_str() : nullptr),
      load_fillers_(load_fillers),
      device_(data.device()),
      depth_(data.steps_to_load_ahead()),
      sampler_(data.make_sampler(split, only)) {
  if (device_.is_cpu()) return;
  copy_stream_ = c10::impl::VirtualGuardImpl(device_.type()).getStreamFromGlobalPool(device_);
}

std::optional<int64_t> Loader::steps_left(int64_t epoch, int64_t cursor) {
  prefetcher_.reset();
  return sampler_->steps_left(epoch, cursor);
}

StepBatches Loader::load(int64_t epoch, int64_t cursor) {
  StepBatches step;
  data_->instance().on_its_behalf(
      [&] { step = depth_ == 0 ? read(epoch, cursor) : read_ahead(epoch, cursor); });
  if (step.batches.empty()) {
    throw std::runtime_error(
        "the " + split_name(split_) +
        " data ended earlier than expected; it may have changed during the run");
  }
  if (copy_stream_) await_copies(step);
  return step;
}

// On a stream of their own, they overlap the steps before.
void Loader::start_copies(StepBatches& step) const {
  const c10::StreamGuard on_copy_stream(*copy_stream_);
  for (Batch& batch : step.batches) {
    for (at::Tensor& tensor : batch.tensors) {
      tensor = tensor.to(device_, tensor.scalar_type(), /*non_blocking=*/true);
    }
  }
  step.copied.emplace(device_.type()).record(*copy_stream_);
}

// It is the device that waits. The allocator must know of the second stream, or it would hand the
// memory to a later batch while this step still reads it.
void Loader::await_copies(const StepBatches& step) const {
  const c10::impl::VirtualGuardImpl streams(device_.type());
  const c10::Stream current = streams.getStream(device_);
  step.copied->block(current);
  for (const Batch& batch : step.batches) {
    for (const at::Tensor& tensor : batch.tensors) {
      if (tensor.has_storage()) streams.recordDataPtrOnStream(tensor.storage().data_ptr(), current);
    }
  }
}

StepBatches Loader::read(int64_t epoch, int64_t cursor) {
  StepPlan plan = sampler_->plan(epoch, cursor);
  StepBatches step{
      .samples = plan.samples, .next_cursor = plan.next_cursor, .ends_epoch = plan.ends_epoch};
  for (MicroBatch& planned : plan.micro_batches) {
    Batch& batch = step.batches.emplace_back(std::move(planned.keys), planned.filler);
    batch.source = source_;
    if (batch.filler && !load_fillers_) continue;
    data_->load(split_, DataSource::Place{epoch, cursor, planned.first_draw}, batch);
  }
  if (copy_stream_) start_copies(step);
  return step;
}

StepBatches Loader::read_ahead(int64_t epoch, int64_t cursor) {
  if (!prefetcher_ || expected_ != std::pair(epoch, cursor)) {
    prefetcher_.emplace(
        depth_, [this, epoch, cursor, ended = false]() mutable -> std::optional<StepBatches> {
          if (ended) return std::nullopt;
          const c10::DeviceGuard pin_for(device_);
          StepBatches step = read(epoch, cursor);
          cursor = step.next_cursor;
          ended = step.ends_epoch || step.batches.empty();
          return step;
        });
  }
  StepBatches step = prefetcher_->take().value();
  expected_ = {epoch, step.next_cursor};
  if (step.ends_epoch) prefetcher_.reset();
  return step;
}

}  // namespace dshost
