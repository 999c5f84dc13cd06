#include "core/step/step_graph.hpp"

#include <c10/util/ScopeExit.h>

#include "core/run/generators.hpp"

namespace dshost {
namespace {

// The plugins have promised not to read the progress. One that does, say to change its ways after
// 1,000 steps, captures other operations under this, and so fails the very first comparison.
dsh_progress far_beyond(dsh_progress progress) {
  constexpr int64_t kFar = 1'000'000'007;
  for (int64_t* count :
       {&progress.step, &progress.epoch, &progress.samples, &progress.epoch_step}) {
    *count += kFar;
  }
  return progress;
}

}  // namespace

StepGraph::StepGraph(const Uses& uses, const Interface<dsh_graphs>& graphs,
                     std::vector<Batch> batches)
    : graphs_(graphs), inputs_(std::move(batches)) {
  for (Batch& batch : inputs_) {
    for (at::Tensor& tensor : batch.tensors) tensor = tensor.clone();
  }
  // Comparing a replay with an eager step takes a copy of the state.
  uint64_t spare_bytes = 0;
  for (const at::Tensor& tensor : uses.sequence.state()) spare_bytes += tensor.nbytes();

  const auto undo = c10::make_scope_exit(
      [&, progress = uses.progress, generators = generator_states(uses.ranks.device())] {
        uses.progress = progress;
        uses.requests.end_capture();
        set_generator_states(uses.ranks.device(), generators);
      });
  uses.progress = far_beyond(uses.progress);
  uses.requests.begin_capture();
  auto queue = [&] {
    return uses.ranks.host().guard([&] {
      queued_ = uses.sequence.queue(inputs_).queued;
      if (uses.requests.capture_made_a_request())
        throw std::runtime_error("it asks the training loop to save, validate or stop");
    });
  };
  try {
    graphs_.call(
        &dsh_graphs::capture, spare_bytes,
        +[](void* function) { return (*static_cast<decltype(queue)*>(function))(); },
        static_cast<void*>(&queue), &graph_);
  } catch (const std::exception&) {
    uses.sequence.abandon();
    throw;
  }
}

// After a failure the graph may be stuck in a collective, and to release it could wait for ever.
StepGraph::~StepGraph() {
  if (std::uncaught_exceptions() == 0) graphs_.ask(&dsh_graphs::release, graph_);
}

StepInFlight StepGraph::replay(const std::vector<Batch>& batches) {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    for (size_t j = 0; j < inputs_[i].tensors.size(); ++j) {
      inputs_[i].tensors[j].copy_(batches[i].tensors[j]);
    }
  }
  graphs_.call(&dsh_graphs::replay, graph_);
  return {.queued = queued_};
}

}  // namespace dshost
