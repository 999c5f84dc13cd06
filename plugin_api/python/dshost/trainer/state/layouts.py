"""The module's own order of its weights' elements, such as channels-last, which a GPU prefers.

A strategy keeps every weight contiguous. A convolution takes the channels-last format from either
operand, so during a run its input is given the format in the weight's place.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from dshost.trainer.context import Context

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _arrange_input(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    dimensions = len(layer.kernel_size) + 2
    if not inputs or not isinstance(inputs[0], Tensor) or inputs[0].ndim != dimensions:
        return inputs
    return inputs[0].to(memory_format=_CHANNELS_LAST[dimensions]), *inputs[1:]


def _is_channels_last(weight: Tensor) -> bool:
    wanted = _CHANNELS_LAST.get(weight.ndim)
    return wanted is not None and weight.is_contiguous(memory_format=wanted)


def _laid_out_like(other: Tensor, values: Tensor) -> Tensor:
    return torch.empty_like(other, dtype=values.dtype, device=values.device).copy_(values)


class Layouts:
    """Make it before the core has placed the weights."""

    def __init__(self, run: Context) -> None:
        self._trainer = run.trainer
        self._originals: dict[Tensor, Tensor] = {
            weight: torch.empty_like(weight, device="meta")
            for weight in run.module.parameters()
            if type(weight) is nn.Parameter
            and weight.layout is torch.strided
            and not weight.is_contiguous()
        }
        for layer in run.module.modules():
            own = (each for each in layer.parameters(recurse=False) if each in self._originals)
            if isinstance(layer, _ConvNd) and any(map(_is_channels_last, own)):
                run.cleanup.enter_context(layer.register_forward_pre_hook(_arrange_input))

    def match_optimizers(self) -> None:
        """A fused optimizer pairs elements by their addresses, whatever their layouts."""
        for optimizer in self._trainer.optimizers:
            for weight in self._originals:
                state = optimizer.state.get(weight, {})
                for name, value in state.items():
                    if isinstance(value, Tensor) and value.shape == weight.shape:
                        state[name] = _laid_out_like(weight, value)

    def give_back(self) -> None:
        """Once the run has ended, and the weights are whole."""
        for weight, original in self._originals.items():
            if weight.shape == original.shape:
                weight.data = _laid_out_like(original, weight.data)
        self.match_optimizers()
