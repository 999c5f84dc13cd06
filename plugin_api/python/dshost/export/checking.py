"""Compares a compiled step with eager PyTorch."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dshost.export.batch import Sizes
from dshost.export.eager import Outcome, run_eagerly, same_randomness
from dshost.export.program import Program
from dshost.export.weights import values_kept

Runner = Callable[[list[Tensor]], list[Tensor]]

# Relative, in the 2-norm. A gradient gets more room because rounding can tip a ReLU over.
_VALUE_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-2
_16_BIT_TOLERANCE = 3e-2

_NUDGES = 3
_NUDGE = 1e-3  # of each weight


def _norm(tensor: Tensor) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).norm())


def _parts(program: Program, outcome: Outcome) -> Iterator[tuple[str, Tensor, bool]]:
    """Each result with its name, and whether it is a gradient."""
    numbers, *rest = outcome.outputs
    for name, (total, weight) in zip(["loss", *program.metrics], numbers.view(-1, 2), strict=True):
        yield f"the weight of '{name}'", weight, False
        yield f"'{name}'", total / weight.clamp(min=1e-30), False
    for name, rows in zip(program.predictions, rest, strict=False):
        yield f"the prediction '{name}'", rows, False
    # The plugin drops the gradients of a batch without weight.
    if numbers[1] != 0:
        for i, gradient in zip(program.gradients, rest[len(program.predictions) :], strict=True):
            yield f"the gradient of '{program.weights[i].names[0]}'", gradient, True
    for declared, value in zip(program.weights, outcome.weights, strict=True):
        yield f"'{declared.names[0]}' after the step", value, False


def _first_difference(program: Program, run: Runner, sizes: Sizes, eager: Outcome) -> str | None:
    weights = [weight.tensor.detach().contiguous().clone() for weight in program.weights]
    try:
        with same_randomness(program.device), torch.no_grad():
            compiled = Outcome(run([*weights, *program.arguments(sizes)]), weights)
    except RuntimeError as error:
        return f"it fails ({error})"

    # In 16 bits, eager PyTorch's own distance from fp32 shows how much rounding does.
    is_exact = program.precision == "fp32"
    exact = eager if is_exact else run_eagerly(replace(program, precision="fp32"), sizes)
    expected = list(_parts(program, eager))
    # A gradient that is zero in theory, as of a bias before a batch norm, is all rounding.
    least_gradient = 1e-2 * max((_norm(x) for _, x, is_one in expected if is_one), default=0)
    for (name, wanted, is_gradient), (_, got, _), (_, precise, _) in zip(
        expected, _parts(program, compiled), _parts(program, exact), strict=False
    ):
        if got.shape != wanted.shape:
            return f"{name} has the shape {list(got.shape)}, not {list(wanted.shape)}"
        if not is_exact and not wanted.is_floating_point():
            continue  # an argmax may tip either way
        tolerance = _GRADIENT_TOLERANCE if is_gradient else _VALUE_TOLERANCE
        scale = max(_norm(wanted), least_gradient if is_gradient else 0.1)
        allowed = scale * (tolerance if is_exact else _16_BIT_TOLERANCE)
        allowed += 3 * _norm(wanted.double() - precise.double())
        gap = _norm(got.double() - wanted.double())
        if gap > allowed or (wanted.isfinite() & ~got.isfinite()).any():
            return f"{name} is off by {gap:.3g} in {_norm(wanted):.3g}"
    return None


def difference(program: Program, run: Runner, sizes: Sizes, eager: Outcome) -> str | None:
    """Describes a result that differs by more than rounding.

    In a small batch, one ReLU that rounding tips over can change every gradient by percents. That
    passes once the weights have moved a little, and a fault does not.
    """
    problem = _first_difference(program, run, sizes, eager)
    for seed in range(_NUDGES if problem else 0):
        random = torch.Generator(program.device).manual_seed(seed)
        with values_kept(program.weights):
            for values in (weight.tensor.data for weight in program.weights if weight.trained):
                values *= torch.empty_like(values).normal_(1, _NUDGE, generator=random)
            if _first_difference(program, run, sizes, run_eagerly(program, sizes)) is None:
                return None
    return problem
