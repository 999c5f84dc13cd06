"""Weights that are not contiguous, such as the channels-last ones that a GPU convolves fastest."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def _laid_out_like(other: Tensor, values: Tensor) -> Tensor:
    return torch.empty_like(other, dtype=values.dtype, device=values.device).copy_(values)


def _is_permuted(weight: Tensor) -> bool:
    is_plain = type(weight) is nn.Parameter and weight.layout is torch.strided
    return is_plain and not weight.is_contiguous()


class Layouts:
    """Notes them before a strategy makes every weight contiguous."""

    def __init__(self, module: nn.Module) -> None:
        self._originals = {
            weight: torch.empty_like(weight, device="meta")
            for weight in filter(_is_permuted, module.parameters())
        }

    def give_back(self) -> None:
        for weight, original in self._originals.items():
            if weight.shape == original.shape:
                weight.data = _laid_out_like(original, weight.data)


def _is_laid_out_otherwise(value: Any, weight: Tensor) -> bool:
    is_alike = type(value) is Tensor and value.shape == weight.shape and not value.is_sparse
    return is_alike and value.stride() != weight.stride()


def match_weights(optimizer: Optimizer) -> None:
    """Its gradients and state come contiguous, and a fused update pairs elements by address."""
    for group in optimizer.param_groups:
        for weight in filter(_is_permuted, group["params"]):
            if weight.grad is not None and _is_laid_out_otherwise(weight.grad, weight):
                weight.grad = _laid_out_like(weight, weight.grad)
            state = optimizer.state.get(weight, {})
            for name, value in state.items():
                if _is_laid_out_otherwise(value, weight):
                    state[name] = _laid_out_like(weight, value)
