"""The user's own optimizers, on this rank's slices of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, optim

from dshost.errors import UsageError
from dshost.trainer.context import Context
from dshost.trainer.patching import patched
from dshost.trainer.rank import gather

# Their rules treat each element by itself, so it makes no difference where a weight is cut.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)


_READ_NO_VALUES = (
    *("__get__", "__set__", "requires_grad_", "detach_", "_is_view", "size", "dim", "numel"),
    *("stride", "storage_offset", "untyped_storage", "is_inference", "is_conj", "is_neg"),
)


class _Elsewhere(Tensor):
    """Stands in `grad` while the slice has a gradient, so that any `zero_grad` drops that."""

    is_zeroed = False

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = function.__name__
        if name in ("zero_", "_foreach_zero_"):
            for each in arguments[0] if name != "zero_" else arguments[:1]:
                each.is_zeroed = True
            return arguments[0]
        if name == "detach" or (name == "__get__" and function.__self__.__name__ == "data"):
            return arguments[0]
        if name not in _READ_NO_VALUES:
            raise UsageError(
                f"a sharded run has no whole gradients, but `{name}` reads one. Clip with "
                "gradient_clip_val or self.clip_gradients; dshost logs grad_norm itself"
            )
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **keywords or {})


def is_per_element(key: str, value: Any, weight: Tensor) -> bool:
    """Of an entry in an optimizer's state."""
    return (
        key != "step"
        and type(value) is Tensor
        and value.shape == weight.shape
        and not value.is_sparse
    )


class Shards:
    def __init__(self, run: Context, indices: dict[Tensor, int]) -> None:
        self._run = run
        self._indices = indices
        self._slices: dict[Tensor, Tensor] = {}
        self._offsets: dict[Tensor, int] = {}
        self._markers: dict[Tensor, _Elsewhere] = {}
        for weight, index in indices.items():
            values, self._offsets[weight] = run.rank.read_slice(index)
            self._slices[weight] = torch.empty(0) if values is None else values.detach()
            marker = torch.zeros((), device=weight.device).expand(weight.shape)
            self._markers[weight] = marker.as_subclass(_Elsewhere)
        run.cleanup.enter_context(patched(run.trainer.precision_plugin, clip_gradients=self._clip))

    def adopt(self, optimizer: optim.Optimizer) -> None:
        """Cuts up whatever state it has for whole weights."""
        if type(optimizer) not in _ELEMENTWISE:
            raise UsageError(
                f"sharding splits each parameter between ranks, and {type(optimizer).__name__} is "
                "not known to update each element independently; use ddp, or an optimizer such as "
                "AdamW or SGD"
            )
        for weight, part in self._slices.items():
            state = optimizer.state.pop(weight, None)
            if state and part.numel():
                optimizer.state[part] = {
                    key: self.cut(weight, value) if is_per_element(key, value, weight) else value
                    for key, value in state.items()
                }

    def cut(self, weight: Tensor, whole: Tensor) -> Tensor:
        part, start = self._slices[weight], self._offsets[weight]
        return (
            whole.reshape(-1)[start : start + part.numel()]
            .view(part.shape)
            .to(part.device, copy=True)
        )

    def slice_of(self, weight: Tensor) -> Tensor:
        return self._slices.get(weight, weight)

    def begin_pass(self) -> None:
        self.drop_zeroed()
        for weight in self._slices:
            weight.grad = None

    def drop_zeroed(self) -> None:
        for weight, part in self._slices.items():
            marker = self._markers[weight]
            if weight.grad is not marker:
                part.grad = None
            elif marker.is_zeroed and part.grad is not None:
                part.grad.zero_()
            marker.is_zeroed = False

    def refuse_whole_gradients(self) -> None:
        if any(type(weight.grad) is Tensor for weight in self._slices):
            raise UsageError(
                "a sharded run needs self.manual_backward(loss) in place of loss.backward()"
            )

    def collect(self) -> None:
        """Takes over the gradients that the strategy has just reduced."""
        for weight, part in self._slices.items():
            if (gradient := self._run.rank.slice_gradient(self._indices[weight])) is not None:
                part.grad = gradient if part.grad is None else part.grad + gradient
            weight.grad = self._markers[weight]

    def set_gradient(self, weight: Tensor, gradient: Tensor | None) -> None:
        self._slices[weight].grad, weight.grad = gradient, self._markers[weight]

    @contextmanager
    def in_place_of_weights(self, optimizer: optim.Optimizer) -> Iterator[None]:
        """At other times its groups hold the module's parameters, as the user's code expects."""
        self.drop_zeroed()
        before = [group["params"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["params"] = [self._slices.get(each, each) for each in group["params"]]
        try:
            yield
        finally:
            for group, parameters in zip(optimizer.param_groups, before, strict=True):
                group["params"] = parameters

    def _clip(
        self, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        if clip_val <= 0:
            return
        self.drop_zeroed()
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        gradients = {each: g for each in weights if (g := self.slice_of(each).grad) is not None}
        if gradient_clip_algorithm == "value":
            for gradient in gradients.values():
                gradient.clamp_(-clip_val, clip_val)
            return
        # Each element is held once in each copy of the model, and other parameters on every rank.
        ranks, copies = self._run.place.world_size, self._count_copies()
        squares = sum(
            gradient.double().square().sum().item() / (copies if each in self._slices else ranks)
            for each, gradient in gradients.items()
        )
        norm = self._run.rank.sum_over_ranks([squares])[0] ** 0.5
        for gradient in gradients.values():
            gradient.mul_(min(1.0, clip_val / (norm + 1e-6)))

    def _count_copies(self) -> int:
        settings, place = self._run.settings, self._run.place
        within = place.local_size if settings["sharded.within-node"] else place.world_size
        return int(place.world_size // (settings["sharded.ranks"] or within))

    def whole_state(self, optimizer: optim.Optimizer) -> dict[str, Any]:
        """Collective. Its state_dict as it would be without sharding, on the CPU."""
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        with self.in_place_of_weights(optimizer):
            saved: dict[str, Any] = optimizer.state_dict()
        own = saved["state"]
        outlines = {
            at: {
                key: ...
                if weights[at] in self._slices
                and is_per_element(key, value, self._slices[weights[at]])
                else value
                for key, value in state.items()
            }
            for at, state in own.items()
        }
        merged = {
            at: state
            for theirs in gather(outlines, self._run.place)
            for at, state in theirs.items()
        }
        whole = {
            at: {
                key: self.join(weights[at], own.get(at, {}).get(key)) if value is ... else value
                for key, value in merged[at].items()
            }
            for at in sorted(merged)
        }
        return saved | {"state": whole}

    def join(self, weight: Tensor, part: Tensor | None) -> Tensor:
        """Collective. The whole of a tensor of which each rank has its slice, on the CPU."""
        whole = torch.zeros(weight.numel(), device=self._run.place.device)
        if (
            part is not None
            and self._run.place.rank < self._run.place.world_size // self._count_copies()
        ):
            whole[self._offsets[weight] : self._offsets[weight] + part.numel()] = part.reshape(-1)
        if self._run.place.world_size > 1:
            dist.all_reduce(whole)
        return whole.view(weight.shape).cpu()
