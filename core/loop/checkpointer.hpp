// Everything that training needs to go on, into a checkpoint and back.
#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "core/loop/checkpoint_writer.hpp"
#include "core/loop/data_files.hpp"
#include "core/loop/optimizer.hpp"

namespace dshost {

class Checkpointer {
 public:
  // `conditions` are those of describe_conditions.
  Checkpointer(Context& context, Network& network, std::vector<Optimizer>& optimizers,
               CheckpointWriter& writer, DataFiles& files, nlohmann::json conditions);

  // Collective. Training pauses for the previous write, if it is not done, and for one copy.
  void save(uint32_t reasons);

  // Collective. Everything but the plugins' state and the generators, which come later.
  void restore(const store::Checkpoint& checkpoint);
  // Reseeds them if the checkpoint's are those of other ranks or devices.
  void restore_generators(const store::Checkpoint& checkpoint) const;

 private:
  using NamedTensors = std::vector<std::pair<const Weight*, at::Tensor>>;

  NamedTensors copy_weights(std::vector<store::Piece>& pieces) const;
  void save_displaced(const Network::Displaced& displaced, store::Snapshot& snapshot,
                      NamedTensors& to_check) const;
  void restore_displaced(const store::Checkpoint& checkpoint) const;
  void save_rank_state(std::vector<store::Piece>& pieces) const;
  void restore_rank_state(const store::Checkpoint& checkpoint) const;

  Context* context_;
  Network* network_;
  std::vector<Optimizer>* optimizers_;
  CheckpointWriter* writer_;
  DataFiles* files_;
  nlohmann::json conditions_;
};

// Gives each rank a random stream of its own.
void seed_for_training(const Context& context);

}  // namespace dshost
