"""Finds what a loss is a mean over, where that is not simply the batch's samples."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_CLASS_LOSSES = (functional.cross_entropy, functional.nll_loss)
_ARGUMENTS = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction")


def _divisor(given: dict[str, Any]) -> Tensor | None:
    """Of a cross-entropy's mean: its targets, less the ignored ones."""
    target: Tensor = given["target"]
    if given.get("reduction", "mean") != "mean" or target.is_floating_point():
        return None
    counts: Tensor = target != given.get("ignore_index", -100)
    if given.get("weight") is not None:
        counts = given["weight"][target * counts] * counts
    return counts.sum()


class Denominators(TorchFunctionMode):
    """Follows each mean cross-entropy for as long as no other tensor enters into it.

    Its divisor says nothing of another term, which must not vanish when every label is ignored.
    """

    def __init__(self) -> None:
        # By the id of each mean. The mean is kept too, so that its id is not used again.
        self._known: dict[int, tuple[Any, Tensor]] = {}

    def of(self, loss: Any) -> Tensor | None:
        return self._known[id(loss)][1] if id(loss) in self._known else None

    def _shared_by(self, arguments: Any) -> Tensor | None:
        found = [self.of(x) for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor)]
        return found[0] if found and all(x is found[0] for x in found) else None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _CLASS_LOSSES:
            divisor = _divisor(dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {}))
        elif self._known and isinstance(result, Tensor | float | torch.SymFloat):
            divisor = self._shared_by((args, kwargs))
        else:
            return result
        if divisor is None:
            self._known.pop(id(result), None)  # `loss += other` gives the same tensor back
        else:
            self._known[id(result)] = result, divisor
        return result
