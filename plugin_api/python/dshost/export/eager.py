"""Runs a step in plain PyTorch, on the model's own tensors, and leaves no trace of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from dshost.export.batch import Sizes
from dshost.export.program import Program
from dshost.export.weights import attributes_kept, values_kept


@dataclass
class Outcome:
    outputs: Sequence[Tensor]
    weights: Sequence[Tensor]  # as the step left them


@contextmanager
def same_randomness(device: str) -> Iterator[None]:
    with torch.random.fork_rng([] if device == "cpu" else None):
        torch.manual_seed(0)
        yield


def run_leaving_attributes(program: Program, sizes: Sizes) -> Outcome:
    with values_kept(program.weights), same_randomness(program.device):
        tensors = [weight.tensor for weight in program.weights]
        outputs = program(*tensors, *program.arguments(sizes))
        return Outcome(outputs, [tensor.detach() for tensor in tensors])


def run_eagerly(program: Program, sizes: Sizes) -> Outcome:
    with attributes_kept(program.model):
        return run_leaving_attributes(program, sizes)
