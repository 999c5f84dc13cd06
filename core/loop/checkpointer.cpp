#include "core/loop/checkpointer.hpp"

#include <dshost/sdk/tensor.hpp>

#include "core/loop/generators.hpp"
#include "core/loop/plugin_state.hpp"
#include "core/loop/sections.hpp"
#include "core/loop/tensors.hpp"
#include "core/loop/weight_files.hpp"

namespace dshost {
namespace {

// No plugin's scope can begin with a dot.
constexpr const char* kMetersKey = ".metrics";
constexpr const char* kRequestsKey = ".requests";

constexpr uint32_t kOfThisInvocation = DSH_REQUEST_SUSPEND | Requests::kCheckData;

std::string generator_key(int32_t rank, size_t index) {
  return rank_key(rank, ".generator." + std::to_string(index));
}

}  // namespace

void seed_for_training(const Context& context) {
  const dsh_run& run = context.run();
  seed_generators(context.device(),
                  derive_seed(run.seed, SeedUse::kTraining, run.rank, context.state.step));
}

Checkpointer::Checkpointer(Context& context, Network& network, std::vector<Optimizer>& optimizers,
                           CheckpointWriter& writer, DataFiles& files, nlohmann::json conditions)
    : context_(&context),
      network_(&network),
      optimizers_(&optimizers),
      writer_(&writer),
      files_(&files),
      conditions_(std::move(conditions)) {}

void Checkpointer::save(uint32_t reasons) {
  context_->events.enter(Activity::kSaving);
  writer_->wait();
  // A step can be saved twice, and no rank may stage it again while rank 0 still commits it.
  context_->ranks().barrier();
  files_->check();
  context_->note_inexactness();

  LoopState& state = context_->state;
  store::CheckpointInfo info{.step = state.step,
                             .epoch = state.epoch,
                             .world_size = context_->run().world_size,
                             .reasons = reasons,
                             .metrics = state.last_metrics,
                             .settings = nlohmann::json::parse(
                                 context_->host.table().settings_json(&context_->host.table()))};
  const std::filesystem::path path = writer_->public_path_of(state.step);
  store::Snapshot snapshot;
  save_plugin_state(*context_, *network_, describe_checkpoint(info, path), snapshot);

  network_->publish();
  NamedTensors copies = copy_weights(snapshot.sections[kModelSection]);
  const Network::Displaced displaced = network_->unpublish();
  if ((reasons & DSH_REQUEST_WEIGHTS_ONLY) == 0) {
    save_displaced(displaced, snapshot, copies);
    const SliceWriter optimizer_state(*context_, *network_, snapshot, kOptimizerSection);
    for (const Optimizer& optimizer : *optimizers_) optimizer.save(optimizer_state);
    save_rank_state(snapshot.sections[kRanksSection]);
  }
  std::erase_if(snapshot.sections, [](const auto& section) { return section.second.empty(); });
  // The plugins that want a final save ask again when they start.
  state.requests = context_->requests.agreed() & ~(kOfThisInvocation | Requests::kFinal);
  info.loop = {{"state", state}, {"conditions", conditions_}, {"data", files_->record()}};

  writer_->start(std::move(info), std::move(snapshot), [copies = std::move(copies)] {
    for (const auto& [weight, copy] : copies) refuse_non_finite(*weight, copy);
  });
  context_->events.enter(Activity::kHandlingEvent);
}

Checkpointer::NamedTensors Checkpointer::copy_weights(std::vector<store::Piece>& pieces) const {
  NamedTensors copies;
  for (const Weight& weight : network_->weights()) {
    if (weight.slice == nullptr || weight.slice->saved_here == 0) continue;
    const at::Tensor copy = snapshot_of(borrow(weight.slice->values));
    for (const std::string& name : weight.names) {
      pieces.push_back(piece_of(name, copy, weight.shape, weight.slice->offset));
    }
    copies.emplace_back(&weight, copy);
  }
  return copies;
}

// The model section has the published weights, which are the ones that people take from it.
void Checkpointer::save_displaced(const Network::Displaced& displaced, store::Snapshot& snapshot,
                                  NamedTensors& to_check) const {
  const SliceWriter target(*context_, *network_, snapshot, kTrainingSection);
  for (const auto& [index, values] : displaced) {
    if (!values.defined()) continue;
    const Weight& weight = network_->at(index);
    target.put(weight.name(), weight, values);
    to_check.emplace_back(&weight, values);
  }
}

void Checkpointer::restore_displaced(const store::Checkpoint& checkpoint) const {
  const SliceReader source(*context_, *network_, checkpoint, kTrainingSection);
  for (size_t index = 0; index < network_->weights().size(); ++index) {
    const Weight& weight = network_->at(index);
    if (!source.contains(weight.name())) continue;
    if (weight.slice != nullptr) source.read(weight.name(), weight, borrow(weight.slice->values));
    network_->announce_written(index);
  }
}

void Checkpointer::save_rank_state(std::vector<store::Piece>& pieces) const {
  const int32_t rank = context_->run().rank;
  const std::vector<at::Tensor> generators = generator_states(context_->device());
  for (size_t i = 0; i < generators.size(); ++i) {
    pieces.push_back(piece_of(generator_key(rank, i), generators[i]));
  }
  pieces.push_back(
      piece_of(rank_key(rank, kMetersKey), tensor_of(context_->training_meters.to_bytes())));
  const int64_t proposed = context_->requests.proposed() & ~kOfThisInvocation;
  pieces.push_back(piece_of(rank_key(rank, kRequestsKey), scalar_of(proposed)));
}

void Checkpointer::restore(const store::Checkpoint& checkpoint) {
  context_->events.enter(Activity::kRestoring);
  load_weights(*context_, *network_, checkpoint.section(kModelSection), checkpoint.path(),
               /*partial=*/false);
  restore_displaced(checkpoint);
  const SliceReader optimizer_state(*context_, *network_, checkpoint, kOptimizerSection);
  for (Optimizer& optimizer : *optimizers_) optimizer.load(optimizer_state);

  checkpoint.info().loop.at("state").get_to(context_->state);
  context_->requests.agree(context_->state.requests);
  restore_rank_state(checkpoint);
}

// With fewer ranks than before, one takes over from several, so that no metric or request is lost.
void Checkpointer::restore_rank_state(const store::Checkpoint& checkpoint) const {
  const store::TensorSet saved = checkpoint.section(kRanksSection);
  const dsh_run& run = context_->run();
  for (int32_t rank = run.rank; rank < checkpoint.info().world_size; rank += run.world_size) {
    context_->training_meters.add_bytes(text_of(read_tensor(saved, rank_key(rank, kMetersKey))));
    const auto proposed = read_tensor(saved, rank_key(rank, kRequestsKey)).item<int64_t>();
    context_->requests.propose(static_cast<uint32_t>(proposed));
  }
}

void Checkpointer::restore_generators(const store::Checkpoint& checkpoint) const {
  const store::TensorSet saved = checkpoint.section(kRanksSection);
  seed_for_training(*context_);
  if (checkpoint.info().world_size != context_->run().world_size) return;

  std::vector<at::Tensor> states = generator_states(context_->device());
  for (size_t i = 0; i < states.size(); ++i) {
    const at::Tensor state = read_tensor(saved, generator_key(context_->run().rank, i));
    if (state.defined() && state.is_same_size(states[i])) states[i] = state;
  }
  set_generator_states(context_->device(), states);
}

}  // namespace dshost
