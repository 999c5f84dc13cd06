#include "core/resume/checkpointer.hpp"

#include <dshost/sdk/tensor.hpp>

#include "core/model/weight_files.hpp"
#include "core/resume/plugin_state.hpp"
#include "core/resume/sections.hpp"
#include "core/resume/slice_state.hpp"
#include "core/run/generators.hpp"
#include "core/run/tensors.hpp"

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

void Checkpointer::save(uint32_t reasons) {
  uses_.events.enter(Activity::kSaving);
  uses_.writer.wait();
  // A step can be saved twice, and no rank may stage it again while rank 0 still commits it.
  uses_.ranks.barrier();
  uses_.files.check();
  LoopState& state = uses_.state;
  state.inexact.merge(uses_.device.sources_of_inexactness(uses_.ranks));

  const dsh_host& host = uses_.ranks.host().table();
  store::CheckpointInfo info{.step = state.step,
                             .epoch = state.epoch,
                             .world_size = uses_.ranks.size(),
                             .reasons = reasons,
                             .metrics = state.last_metrics,
                             .settings = nlohmann::json::parse(host.settings_json(&host))};
  const std::filesystem::path path = uses_.writer.public_path_of(state.step);
  store::Snapshot snapshot;
  save_plugin_state(uses_.ranks, uses_.events, uses_.weights, describe_checkpoint(info, path),
                    snapshot);

  uses_.weights.publish();
  NamedTensors copies = copy_weights(snapshot.sections[kModelSection]);
  const ModelWeights::Displaced displaced = uses_.weights.unpublish();
  if ((reasons & DSH_REQUEST_WEIGHTS_ONLY) == 0) {
    save_displaced(displaced, snapshot, copies);
    save_optimizers(snapshot);
    save_rank_state(snapshot.sections[kRanksSection]);
  }
  std::erase_if(snapshot.sections, [](const auto& section) { return section.second.empty(); });
  // The plugins that want a final save ask again when they start.
  state.requests = uses_.requests.agreed() & ~(kOfThisInvocation | Requests::kFinal);
  info.loop = {{"state", state},
               {"course", course_of(state)},
               {"conditions", conditions_},
               {"data", uses_.files.record()}};

  uses_.writer.start(std::move(info), std::move(snapshot), [copies = std::move(copies)] {
    for (const auto& [weight, copy] : copies) refuse_non_finite(*weight, copy);
  });
  uses_.events.enter(Activity::kHandlingEvent);
}

Checkpointer::NamedTensors Checkpointer::copy_weights(std::vector<store::Piece>& pieces) const {
  NamedTensors copies;
  for (const Weight& weight : uses_.weights.all()) {
    if (weight.slice == nullptr || weight.slice->saved_here == 0) continue;
    if (!is_saved(uses_.weights, weight)) continue;
    const at::Tensor copy = snapshot_of(borrow(weight.slice->values));
    for (const std::string& name : weight.names) {
      pieces.push_back(piece_of(name, copy, weight.shape, weight.slice->offset));
    }
    copies.emplace_back(&weight, copy);
  }
  if (uses_.ranks.leads()) name_unsaved_weights(uses_.weights, pieces);
  return copies;
}

// The model section has the published weights, which are the ones that people take from it.
void Checkpointer::save_displaced(const ModelWeights::Displaced& displaced,
                                  store::Snapshot& snapshot, NamedTensors& to_check) const {
  const SliceWriter target(uses_.ranks, uses_.weights, snapshot, kTrainingSection);
  for (const auto& [index, values] : displaced) {
    if (!values.defined()) continue;
    const Weight& weight = uses_.weights.at(index);
    target.put(weight.name(), weight, values);
    to_check.emplace_back(&weight, values);
  }
}

void Checkpointer::restore_displaced(const store::Checkpoint& checkpoint) const {
  const SliceReader source(uses_.ranks, uses_.weights, checkpoint, kTrainingSection);
  for (size_t index = 0; index < uses_.weights.all().size(); ++index) {
    const Weight& weight = uses_.weights.at(index);
    if (!source.contains(weight.name())) continue;
    if (weight.slice != nullptr) source.read(weight.name(), weight, borrow(weight.slice->values));
    uses_.weights.announce_written(index);
  }
}

void Checkpointer::save_optimizers(store::Snapshot& snapshot) const {
  const SliceWriter target(uses_.ranks, uses_.weights, snapshot, kOptimizerSection);
  for (Optimizer& optimizer : uses_.optimizers) {
    for (const Optimizer::Member& member : optimizer.members()) {
      const Weight& weight = *member.weight;
      for (size_t slot = 0; slot < member.slots.size(); ++slot) {
        target.put(weight.name() + "/" + optimizer.slot_names()[slot], weight, member.slots[slot]);
      }
      target.put_count(weight.name() + "/step", weight, member.updates);
    }
  }
}

void Checkpointer::restore_optimizers(const store::Checkpoint& checkpoint) const {
  const SliceReader source(uses_.ranks, uses_.weights, checkpoint, kOptimizerSection);
  for (Optimizer& optimizer : uses_.optimizers) {
    const std::vector<std::string>& slots = optimizer.slot_names();
    size_t without_state = 0;
    for (Optimizer::Member& member : optimizer.members()) {
      const std::string stem = member.weight->name() + "/";
      const auto is_saved = [&](const std::string& slot) { return source.contains(stem + slot); };
      // Only --allow-changes leads here: another optimizer, or a weight that was frozen.
      if (!is_saved("step") || !std::ranges::all_of(slots, is_saved)) {
        ++without_state;
        continue;
      }
      member.updates = source.read_count(stem + "step");
      for (size_t slot = 0; slot < slots.size(); ++slot) {
        source.read(stem + slots[slot], *member.weight, member.slots[slot]);
      }
    }
    if (without_state == 0) continue;
    uses_.ranks.warn_once(c10::str("the checkpoint has no '", optimizer.plugin().name,
                                   "' state for ", without_state,
                                   " parameters, so their optimizer state starts afresh"));
  }
}

void Checkpointer::save_rank_state(std::vector<store::Piece>& pieces) const {
  const int32_t rank = uses_.ranks.rank();
  const std::vector<at::Tensor> generators = generator_states(uses_.device.get());
  for (size_t i = 0; i < generators.size(); ++i) {
    pieces.push_back(piece_of(generator_key(rank, i), generators[i]));
  }
  pieces.push_back(
      piece_of(rank_key(rank, kMetersKey), tensor_of(uses_.training_meters.to_bytes())));
  const int64_t proposed = uses_.requests.proposed() & ~kOfThisInvocation;
  pieces.push_back(piece_of(rank_key(rank, kRequestsKey), scalar_of(proposed)));
}

void Checkpointer::restore_weights(const store::Checkpoint& checkpoint) const {
  uses_.events.enter(Activity::kRestoring);
  load_weights(uses_.ranks, uses_.weights, checkpoint.section(kModelSection), checkpoint.path(),
               /*partial=*/false);
  restore_displaced(checkpoint);
}

void Checkpointer::restore(const store::Checkpoint& checkpoint) {
  restore_weights(checkpoint);
  restore_optimizers(checkpoint);
  const nlohmann::json& loop = checkpoint.info().loop;
  loop.at("state").get_to(uses_.state);
  if (loop.contains("course")) restore_course(loop["course"], uses_.state);
  uses_.requests.agree(uses_.state.requests);
  restore_rank_state(checkpoint);
}

// With fewer ranks than before, one takes over from several, so that no metric or request is lost.
void Checkpointer::restore_rank_state(const store::Checkpoint& checkpoint) const {
  const store::TensorSet saved = checkpoint.section(kRanksSection);
  const Ranks& ranks = uses_.ranks;
  for (int32_t rank = ranks.rank(); rank < checkpoint.info().world_size; rank += ranks.size()) {
    uses_.training_meters.add_bytes(text_of(read_tensor(saved, rank_key(rank, kMetersKey))));
    const auto proposed = read_tensor(saved, rank_key(rank, kRequestsKey)).item<int64_t>();
    uses_.requests.propose(static_cast<uint32_t>(proposed));
  }
}

void Checkpointer::restore_generators(const store::Checkpoint& checkpoint) const {
  const store::TensorSet saved = checkpoint.section(kRanksSection);
  if (checkpoint.info().world_size != uses_.ranks.size()) return;

  std::vector<at::Tensor> states = generator_states(uses_.device.get());
  for (size_t i = 0; i < states.size(); ++i) {
    const at::Tensor state = read_tensor(saved, generator_key(uses_.ranks.rank(), i));
    if (state.defined() && state.is_same_size(states[i])) states[i] = state;
  }
  set_generator_states(uses_.device.get(), states);
}

}  // namespace dshost
