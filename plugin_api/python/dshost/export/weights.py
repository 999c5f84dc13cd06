"""A module's parameters and buffers, as its state_dict names them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dshost.export.refusal import Refusal, line_of


@dataclass(eq=False)
class Weight:
    tensor: Tensor
    names: list[str] = field(default_factory=list)  # several if it is tied
    slots: list[tuple[dict[str, Any], str]] = field(default_factory=list)  # where modules keep it
    trained: bool = False
    decays: bool = True
    rate_scale: float = 1
    optimizer: str | None = None

    @property
    def is_buffer(self) -> bool:
        return not isinstance(self.tensor, nn.Parameter)

    @property
    def current(self) -> Tensor:
        """What the module holds now: a step may assign to a buffer."""
        table, key = self.slots[0]
        tensor: Tensor = table[key]
        return tensor


def weights_of(model: nn.Module) -> list[Weight]:
    """Buffers that are not persistent are left out, and so become constants of the graph."""
    weights: dict[int, Weight] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.SyncBatchNorm):
            problem = f"the SyncBatchNorm '{prefix}' would see one rank's samples only"
            raise Refusal(problem, "Use a plain batch norm, if that will do.")
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for key, tensor in table.items():
                if tensor is None or key in module._non_persistent_buffers_set:
                    continue
                weight = weights.setdefault(id(tensor), Weight(tensor))
                weight.names.append(f"{prefix}.{key}" if prefix else key)
                weight.slots.append((table, key))
                weight.trained = tensor.requires_grad and not weight.is_buffer
    for weight in weights.values():
        _check(weight)

    names = {name for weight in weights.values() for name in weight.names}
    if odd := sorted(names ^ model.state_dict().keys()):
        raise Refusal(
            f"the model's state_dict differs from its parameters and buffers in '{odd[0]}', so the "
            "trained weights would not load back",
            "Keep extra state in a buffer, and remove hooks that rewrite the state_dict.",
        )
    return list(weights.values())


def _check(weight: Weight) -> None:
    tensor, name = weight.tensor, weight.names[0]
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise Refusal(f"'{name}' has no values yet", "Initialise the model in the factory.")
    if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized:
        raise Refusal(f"'{name}' is sparse, complex or quantized", "Keep it as a plain tensor.")
    if weight.trained and tensor.dtype != torch.float32:
        raise Refusal(
            f"the parameter '{name}' is {tensor.dtype}, but dshost trains fp32 weights",
            "Call model.float(), and export with --precision bf16 or fp16 to compute in 16 bits.",
        )
    for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
        for hook in (hooks or {}).values():
            raise Refusal(
                f"a hook on the gradient of '{name}' would be lost",
                "Register it on an activation inside forward, or use --clip-norm.",
                line_of(hook),
            )


@contextmanager
def substituted(weights: Sequence[Weight], tensors: Sequence[Tensor]) -> Iterator[None]:
    try:
        for weight, tensor in zip(weights, tensors, strict=True):
            for table, key in weight.slots:
                table[key] = tensor
        yield
    finally:
        for weight in weights:
            for table, key in weight.slots:
                table[key] = weight.tensor


@contextmanager
def values_kept(weights: Sequence[Weight]) -> Iterator[None]:
    values = [weight.tensor.detach().clone() for weight in weights]
    try:
        yield
    finally:
        for weight, value in zip(weights, values, strict=True):
            weight.tensor.data = value


@contextmanager
def attributes_kept(model: nn.Module) -> Iterator[None]:
    """Undoes assignments to the modules' attributes, train() and eval() among them."""
    before = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for attributes, saved in before:
            attributes.clear()
            attributes.update(saved)
