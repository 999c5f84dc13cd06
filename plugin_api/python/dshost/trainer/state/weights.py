"""The module's parameters and buffers, as the core and the strategy know them."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dshost.errors import UsageError
from dshost.trainer.context import Context
from dshost.trainer.patching import patched
from dshost.trainer.state.layouts import Layouts, match_weights
from dshost.trainer.state.packing import is_storable
from dshost.trainer.state.shards import Shards
from dshost.trainer.state.units import Units


@dataclass(eq=False)
class Weight:
    tensor: Tensor  # what the core was given
    home: dict[str, Any]  # its module's parameters or buffers
    attribute: str
    is_buffer: bool
    is_trained: bool
    names: list[str] = field(default_factory=list)  # several if it is tied
    unit: int | None = None  # if stage 3 frees it
    index: int = 0
    memory: Tensor | None = None  # where the core looks for its values

    def stand_in(self) -> Tensor | None:
        """The module's tensor, if the module has put one of the same kind in this one's place.

        `self.mean = ...` and `weight.data = ...` do that.
        """
        live, memory = self.home.get(self.attribute), self.memory
        if live is None or memory is None or live.data_ptr() == memory.data_ptr():
            return None
        return live if self.is_current() else None

    def is_current(self) -> bool:
        """False once the module has dropped it, or given it another shape."""
        live, memory = self.home.get(self.attribute), self.memory
        if live is None or memory is None:
            return live is not None
        return (live.shape, live.dtype, live.layout) == (memory.shape, memory.dtype, memory.layout)


class Weights:
    def __init__(self, run: Context, unit_classes: tuple[type, ...]) -> None:
        self._run = run
        self._is_sharded = "sharded.stage" in run.settings
        self._sparse: set[int] = set()
        self._buffers: list[Weight] = []
        self._unit_modules: dict[int, nn.Module] = {}
        # Each one's requires_grad, which the core sets in its own way.
        self._flags: list[tuple[Tensor, bool]] = []
        self.units = Units(run, unit_classes)
        self.all: list[Weight] = []  # in the core's order
        self.trained: list[Tensor] = []
        self.shards: Shards | None = None
        self.are_whole = not self._is_sharded

    def declare(self) -> None:
        """Collective."""
        run, rank = self._run, self._run.rank
        self._layouts = Layouts(run.module)
        if self._is_sharded:
            self._keep_recurrent_weights_in_place()
        else:
            run.trainer.strategy.model_to_device()
        found = self._find()
        self._flags = [(weight.tensor, weight.tensor.requires_grad) for weight in found]
        self.trained = [weight.tensor for weight in found if weight.is_trained]
        if self._is_sharded or run.place.world_size > 1:
            self.refuse_foreign_hooks()
            run.cleanup.callback(self._unhook)

        for module, members in self._by_unit(found):
            unit = rank.begin_unit(members[0].names[0].rpartition(".")[0])
            self._add(members, unit)
            rank.end_unit()
            self._unit_modules[unit] = module
        self._add([weight for weight in found if weight.unit is None], None)

    def _keep_recurrent_weights_in_place(self) -> None:
        """On a GPU they would move into a block for cuDNN, which the strategy never updates."""
        for part in self._run.module.modules():
            if isinstance(part, nn.RNNBase):
                self._run.cleanup.enter_context(patched(part, flatten_parameters=lambda: None))

    def _find(self) -> list[Weight]:
        module = self._run.module
        embeddings = (nn.Embedding, nn.EmbeddingBag)
        self._sparse = {
            id(m.weight) for m in module.modules() if isinstance(m, embeddings) and m.sparse
        }
        # A strategy packs buffers into one block, and torch.save refuses views of several types.
        copies_buffers = self._is_sharded or self._run.place.world_size > 1
        found: dict[int, Weight] = {}
        for path, part in module.named_modules(remove_duplicate=False):
            unsaved = vars(part).get("_non_persistent_buffers_set", ())
            for home, is_buffer in ((part._parameters, False), (part._buffers, True)):
                for attribute, tensor in home.items():
                    if tensor is None or attribute in unsaved or not is_storable(tensor):
                        continue
                    if id(tensor) not in found:
                        given = tensor.detach().clone() if is_buffer and copies_buffers else tensor
                        is_trained = not is_buffer and self._can_train(tensor)
                        found[id(tensor)] = Weight(given, home, attribute, is_buffer, is_trained)
                    found[id(tensor)].names.append(f"{path}.{attribute}".lstrip("."))
        return list(found.values())

    def _can_train(self, parameter: Tensor) -> bool:
        """By the strategy. Gradients sums the gradients of any other parameters."""
        is_plain = parameter.dtype is torch.float32 and not self.is_sparse(parameter)
        return (
            self._run.place.command == "fit"
            and parameter.requires_grad
            and is_plain
            and parameter.numel() > 0
        )

    def _by_unit(self, found: list[Weight]) -> list[tuple[nn.Module, list[Weight]]]:
        """A weight that is tied to one outside its unit stays whole."""
        by_unit = []
        paths = list(self._run.module.named_modules(remove_duplicate=False))
        for unit in self.units.choose():
            prefixes = tuple(f"{path}." for path, part in paths if part is unit)
            members = [
                weight
                for weight in found
                if not weight.is_buffer
                and weight.tensor.dtype is torch.float32
                and not self.is_sparse(weight.tensor)
                if all(name.startswith(prefixes) for name in weight.names)
            ]
            by_unit += [(unit, members)] if members else []
        return by_unit

    def _add(self, weights: list[Weight], unit: int | None) -> None:
        for weight in weights:
            weight.unit, weight.index = unit, len(self.all)
            self.all.append(weight)
            for name in weight.names:
                self._run.rank.add_weight(name, weight.tensor, weight.is_buffer, weight.is_trained)

    def take_back(self) -> None:
        """Once the core has placed them. Further calls do nothing."""
        if not self._flags:
            return
        for tensor, requires_grad in self._flags:
            tensor.requires_grad_(requires_grad)
        self._flags = []
        if self._is_sharded:
            self._run.trainer.strategy.model_to_device()
        for weight in self.all:
            weight.memory = weight.tensor.data if weight.unit is None else None
        self._buffers = [weight for weight in self.all if weight.is_buffer]
        self.copy_from_core()
        if self._run.place.world_size > 1:
            self._broadcast_the_others()
        # The core's memory then holds a copy. A sharded update needs it to be the weight itself.
        if not self._is_sharded:
            self._layouts.give_back()
        for unit, module in self._unit_modules.items():
            self.units.watch(module, unit, [each.tensor for each in self.all if each.unit == unit])
        if self._is_sharded and self.trained:
            self.shards = Shards(self._run, {w.tensor: w.index for w in self.all if w.is_trained})

    def _broadcast_the_others(self) -> None:
        """The core has given all ranks rank 0's weights, but not those that it cannot store."""
        known = {id(weight.home[weight.attribute]) for weight in self.all}
        for tensor in (*self._run.module.parameters(), *self._run.module.buffers()):
            is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
            if id(tensor) not in known and is_plain and tensor.numel() and not tensor.is_meta:
                leaders = tensor.detach().clone(memory_format=torch.contiguous_format)
                dist.broadcast(leaders.view(-1).view(torch.uint8), 0)
                tensor.data = leaders

    def is_sparse(self, parameter: Tensor) -> bool:
        return id(parameter) in self._sparse

    def copy_to_core(self) -> None:
        _copy(self.all, to_core=True)

    def copy_from_core(self) -> None:
        _copy(self.all, to_core=False)

    def move_to_core(self) -> None:
        """A sharded update reaches only the core's memory, which `weight.data = ...` leaves."""
        for weight in self.all:
            if weight.is_trained and weight.stand_in() is weight.tensor:
                assert weight.memory is not None
                weight.tensor.data = weight.memory.copy_(weight.tensor.data)

    def copy_buffers_to_core(self) -> None:
        _copy(self._buffers, to_core=True)

    def copy_buffers_from_core(self) -> None:
        _copy(self._buffers, to_core=False)

    def refuse_foreign_hooks(self) -> None:
        if any(parameter._post_accumulate_grad_hooks for parameter in self.trained):
            raise UsageError(
                "dshost does not support register_post_accumulate_grad_hook under this strategy, "
                "which needs that hook itself; use register_hook, or on_after_backward"
            )

    def refuse_training_of_sharded(self, parameters: list[nn.Parameter]) -> None:
        if self.units.are_in_use and any(map(self.units.is_absent, parameters)):
            raise UsageError(
                "stage 3 of sharding cannot unfreeze a layer during the run; use stage 2"
            )

    def _unhook(self) -> None:
        """The strategy's hooks must not outlive it."""
        with self.units.unguarded():
            for parameter in self.trained:
                if not parameter._post_accumulate_grad_hooks:
                    self._run.rank.unhook(parameter)

    def state_dict(self, gathers: bool) -> dict[str, Any]:
        """Collective if it `gathers` the weights of stage 3. Otherwise those are left empty."""
        with self.units.unguarded():
            state: dict[str, Any] = self._run.module.state_dict()
            for weight in (each for each in self.all if each.unit is not None):
                values = torch.empty_like(weight.tensor, device="meta")
                if gathers:
                    whole = self._run.rank.read_weight(weight.index)
                    values = whole.cpu() if self._run.place.rank == 0 else values
                state.update({name: values for name in weight.names if name in state})
        return state

    def abandon(self) -> None:
        """After a failure. The weights that stage 3 has freed are left empty."""
        self.units.forget()
        for weight in self.all if not self.are_whole else ():
            weight.tensor.grad = None
            if weight.unit is not None:
                weight.tensor.data = torch.empty(0)

    def make_whole(self) -> None:
        """Collective. Gives the module and its optimizers all of their tensors back, on the CPU."""
        if self.are_whole:
            return
        parameters = [weight for weight in self.all if not weight.is_buffer]
        self.copy_to_core()
        wholes = [
            self._run.rank.read_weight(each.index).to("cpu", copy=True) for each in parameters
        ]
        states = (
            [self.shards.whole_state(each) for each in self._run.trainer.optimizers]
            if self.shards
            else []
        )
        self.units.forget()
        for weight, whole in zip(parameters, wholes, strict=True):
            weight.tensor.grad = None
            weight.tensor.data = whole
        self._layouts.give_back()
        for optimizer, state in zip(self._run.trainer.optimizers, states, strict=False):
            optimizer.load_state_dict(state)
            match_weights(optimizer)
        self.are_whole = True


def _copy(weights: list[Weight], to_core: bool) -> None:
    pairs = [(live.data, each.memory) for each in weights if (live := each.stand_in()) is not None]
    for live, memory in pairs:
        assert memory is not None
        memory.copy_(live) if to_core else live.copy_(memory)
