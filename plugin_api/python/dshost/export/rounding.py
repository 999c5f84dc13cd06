"""Eager PyTorch with fewer bits, which shows how much of a result is rounding."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_DROPPED_BITS = 6  # of fp32's 24


def _rounded(tensor: Tensor) -> Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    half = 1 << (_DROPPED_BITS - 1)
    return ((tensor.view(torch.int32) + half) & (-2 * half)).view(torch.float32)


class CoarseRounding(TorchDispatchMode):
    """Unlike random noise, it keeps equal numbers equal, and masks and counts exact."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not func.is_view and not func._schema.is_mutable:
            args = pytree.tree_map_only(Tensor, _rounded, args)
        return func(*args, **(kwargs or {}))
