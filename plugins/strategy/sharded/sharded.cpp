// Data parallelism in which each rank keeps only a shard of the optimizer's state (stage 1), of the
// gradients too (2), and of the weights too (3), after ZeRO (Rajbhandari et al., 2020).
#include <deque>
#include <dshost/sdk/gradients.hpp>
#include <dshost/sdk/packing.hpp>
#include <dshost/sdk/plugin.hpp>
#include <map>
#include <ranges>

#include "block.hpp"
#include "reducer.hpp"
#include "units.hpp"

namespace sharded {
namespace {

Layout make_layout(const dshost::Host& host, const dsh_run& run) {
  const auto ranks = host.option<std::optional<int32_t>>("ranks");
  const bool within_node = host.option<bool>("within-node");
  if (ranks && within_node) {
    throw dshost::UsageError("give --sharded.ranks or --sharded.within-node, not both");
  }
  const int32_t shards = ranks.value_or(within_node ? run.local_size : run.world_size);
  if (run.world_size % shards != 0) {
    throw dshost::UsageError(c10::str("cannot shard the model over groups of ", shards,
                                      " ranks, since that does not divide the job's ",
                                      run.world_size,
                                      "; change --sharded.ranks or --sharded.within-node"));
  }
  const bool adds_in_order = host.setting<std::optional<bool>>("invariant") == true;
  if (adds_in_order && shards != run.world_size) {
    throw dshost::UsageError(
        "--invariant needs one copy of the model on all ranks, since copies would sum their "
        "gradients apart; drop --sharded.ranks and --sharded.within-node");
  }
  const dshost::Group world(host);
  const int32_t copy = run.rank / shards;
  const int32_t shard = run.rank % shards;
  const at::Device device(run.device);
  return {.world = world,
          .shards = world.split(copy, shard, shards),
          .replicas = world.split(shard, copy, run.world_size / shards),
          .device = device,
          .home = host.option<bool>("offload") ? at::Device(at::kCPU) : device,
          .wire = host.option<std::string>("wire") == "bf16" ? at::kBFloat16 : at::kFloat,
          .adds_in_order = adds_in_order};
}

class Sharded : public dshost::Plugin {
 public:
  explicit Sharded(dshost::Host host)
      : Plugin(host),
        layout_(make_layout(host, run())),
        stage_(host.option<std::optional<int>>("stage")),
        units_([this](Block& block) {
          if (block.pass() == pass_) reducers_.at(pass_).reduce(block);
        }),
        table_{.size = DSH_STRATEGY_SIZE,
               .lockstep = stage_ == 1 ? 0 : 1,
               .add_unit = forward<&Sharded::add_unit>,
               .start = forward<&Sharded::start>,
               .backward = forward<&Sharded::backward>,
               .reduce = forward<&Sharded::reduce>,
               .squared_norm = forward<&Sharded::squared_norm>,
               .end_pass = forward<&Sharded::end_pass>,
               .read_weight = forward<&Sharded::read_weight>,
               .weight_written = forward<&Sharded::weight_written>,
               .enter_unit = stage_.value_or(3) == 3 ? forward<&Sharded::enter_unit> : nullptr,
               .leave_unit = stage_.value_or(3) == 3 ? forward<&Sharded::leave_unit> : nullptr,
               .adds_in_order = layout_.adds_in_order ? 1 : 0} {
    promise(DSH_PROMISE_LATE_CHECKS);
  }

  const void* find_interface(std::string_view id) override {
    return id == DSH_STRATEGY ? &table_ : Plugin::find_interface(id);
  }

 private:
  struct Place {
    at::Tensor tensor;
    Block* block = nullptr;  // null if every rank keeps all of it
    Member* member = nullptr;
  };

  // The root unit comes last, so the first unit tells whether the model has others.
  void settle_stage(const dsh_unit& unit) {
    const bool has_units = unit.id != DSH_ROOT_UNIT || has_units_;
    if (stage_ == 3 && !has_units) {
      throw dshost::UsageError(
          "stage 3 gathers parameters one unit (a block of layers) at a time, and this model "
          "declares no units; use --sharded.stage 2");
    }
    has_units_ = has_units;
    if (!stage_) stage_ = has_units ? 3 : 2;
  }

  void add_unit(const dsh_unit* unit) {
    settle_stage(*unit);
    // Nothing marks the use of the root unit's weights, so they stay whole.
    const bool resident = stage_ != 3 || unit->id == DSH_ROOT_UNIT;
    std::map<std::pair<int32_t, at::ScalarType>, std::vector<Member>> by_kind;
    for (uint64_t i = 0; i < unit->count; ++i) {
      const at::Tensor tensor = dshost::borrow(unit->tensors[i]);
      const bool is_buffer = (unit->weights[i]->flags & DSH_WEIGHT_BUFFER) != 0;
      const bool trained = unit->passes[i] != DSH_NO_PASS;
      if (!is_buffer && tensor.is_floating_point() && tensor.numel() > 0 &&
          (trained || !resident)) {
        by_kind[{unit->passes[i], tensor.scalar_type()}].push_back(
            {.index = places_.size(), .tensor = tensor});
      } else {
        (is_buffer ? buffers_ : constants_).push_back(tensor);
      }
      places_.push_back({.tensor = tensor});
    }
    for (const auto& [kind, members] : by_kind) add_blocks(members, unit->id, kind.first, resident);
  }

  void add_blocks(const std::vector<Member>& members, int32_t unit, int32_t pass, bool resident) {
    const double limit = host().option<double>("bucket-mb") * (1 << 20);
    for (auto first = members.begin(), end = first; first != members.end(); first = end) {
      for (double bytes = 0; end != members.end() && bytes < limit; ++end) {
        bytes += static_cast<double>(end->tensor.nbytes());
      }
      Block& block = blocks_.emplace_back(layout_, std::vector(first, end), unit, pass, resident);
      if (!resident) units_.add(block);
      for (Member& member : block.members())
        places_[member.index] = {member.tensor, &block, &member};
    }
  }

  void start(const dsh_slice* const** slices, uint64_t* count) {
    host().info(c10::str("stage ", *stage_, ", with each copy of the model on ",
                         layout_.shards.size(), " of ", layout_.world.size(), " ranks"));
    buffer_block_ = dshost::pack(buffers_, layout_.device);
    for (const at::Tensor& block : {buffer_block_, dshost::pack(constants_, layout_.device)}) {
      if (block.defined()) layout_.world.broadcast(block).wait();
    }
    for (uint64_t index = 0; index < places_.size(); ++index) add_slice(index);
    *slices = slices_.data();
    *count = slices_.size();

    // Backward runs from the last layer to the first, and the root unit tends to hold the first.
    std::map<int32_t, std::vector<Block*>> by_pass;
    for (const bool root : {false, true}) {
      for (Block& block : std::views::reverse(blocks_)) {
        if ((block.unit() == DSH_ROOT_UNIT) == root) by_pass[block.pass()].push_back(&block);
      }
    }
    by_pass.erase(DSH_NO_PASS);
    for (const auto& [pass, blocks] : by_pass) reducers_.try_emplace(pass, layout_, blocks);
  }

  void add_slice(uint64_t index) {
    const Place& place = places_[index];
    if (place.member != nullptr) {
      if (place.member->slice.values != nullptr) slices_.push_back(&place.member->slice);
      return;
    }
    Member& whole = unsharded_.emplace_back(index, place.tensor);
    whole.slice_values = place.tensor.variable_data();
    whole.slice = {.size = DSH_SLICE_SIZE,
                   .saved_here = layout_.world.rank() == 0 ? 1 : 0,
                   .weight = index,
                   .values = dshost::lend(whole.slice_values)};
    slices_.push_back(&whole.slice);
  }

  void backward(const dsh_backward* backward) {
    pass_ = backward->pass;
    Reducer& reducer = reducers_.at(pass_);
    const bool reduces = stage_ != 1 || backward->last != 0 || layout_.adds_in_order;
    // In stage 3, as with the model's own collectives, gathers come between the reductions.
    reducer.begin_backward(reduces && stage_ != 3 && backward->model_has_collectives == 0);
    dshost::borrow(backward->loss).backward(dshost::borrow(backward->seed));
    units_.end_backward();
    if (reduces) reducer.reduce_resident();
  }

  void reduce(int32_t pass, dsh_tensor* tally) {
    Reducer& reducer = reducers_.at(pass);
    // In stage 1, a rank without samples has run no last backward pass.
    if (stage_ == 1) reducer.reduce_resident();
    dshost::Group::Work buffers;
    if (buffer_block_.defined()) buffers = layout_.world.broadcast(buffer_block_);
    reducer.finish(dshost::borrow(tally));
    buffers.wait();
  }

  void squared_norm(int32_t /*pass*/, dsh_tensor* result) {
    const at::Tensor squares = dshost::borrow(result);
    dshost::sum_squares(slices_, squares);
    layout_.shards.sum(squares).wait();
  }

  void end_pass(int32_t pass, int32_t updated) {
    const std::vector<Block*>& blocks = reducers_.at(pass).blocks();
    for (Block* block : blocks) block->drop_gradients();
    if (updated == 0) return;
    for (Block* block : blocks) block->refresh();
    for (Block* block : blocks) {
      if (block->is_resident()) block->finish_gather();
    }
  }

  void read_weight(uint64_t index, dsh_tensor** tensor) {
    const Place& place = places_.at(index);
    const bool lasts = place.block == nullptr || place.block->is_resident();
    if (!lasts) units_.gather(place.block->unit());
    *tensor = dshost::hand_over(lasts ? place.tensor.detach() : place.tensor.detach().clone());
  }

  void weight_written(uint64_t index) {
    const Place& place = places_.at(index);
    if (place.block != nullptr) place.block->refresh(*place.member);
  }

  void enter_unit(int32_t unit, dsh_tensor** /*tensors*/, uint64_t /*count*/) {
    units_.enter(unit);
  }

  void leave_unit(int32_t unit, dsh_tensor** tensors, uint64_t count) {
    units_.leave(unit, {tensors, count});
  }

  Layout layout_;
  std::optional<int> stage_;
  bool has_units_ = false;
  int32_t pass_ = 0;

  std::vector<Place> places_;  // by weight
  std::deque<Block> blocks_;
  std::deque<Member> unsharded_;
  std::vector<at::Tensor> buffers_;
  std::vector<at::Tensor> constants_;
  at::Tensor buffer_block_;
  std::vector<const dsh_slice*> slices_;

  std::map<int32_t, Reducer> reducers_;  // by pass
  Units units_;
  dsh_strategy table_;
};

}  // namespace
}  // namespace sharded

DSHOST_PLUGIN(sharded::Sharded, {
  "name": "sharded", "kind": "strategy",
  "aliases": {"fsdp": {"stage": 3}, "zero1": {"stage": 1}, "zero2": {"stage": 2},
              "zero3": {"stage": 3}},
  "help": "Data parallel, with optimizer state, gradients and parameters sharded over the ranks",
  "options": [
    {"name": "stage", "type": "int", "min": 1, "max": 3,
     "help": "1 shards optimizer state, 2 also gradients, 3 also parameters; by default 3 if it can"},
    {"name": "within-node", "type": "bool", "default": false,
     "help": "Shard within each node, and keep a copy of the model on each"},
    {"name": "ranks", "type": "int", "min": 1, "max": 1048576,
     "help": "Shard within each group of this many consecutive ranks; by default over all ranks"},
    {"name": "wire", "type": "choice", "choices": ["fp32", "bf16"], "default": "fp32",
     "alters-result": true, "help": "The type in which gradients are sent between ranks"},
    {"name": "offload", "type": "bool", "default": false,
     "help": "Keep shards and optimizer state in CPU memory, and update them there"},
    {"name": "bucket-mb", "type": "float", "default": 32, "min": 1e-6, "max": 65536,
     "help": "The size in megabytes of the blocks in which parameters and gradients are sent"}
  ]
});
