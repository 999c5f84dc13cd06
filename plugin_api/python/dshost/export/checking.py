"""Compares a compiled step with eager PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dshost.export.batch import Sizes
from dshost.export.eager import Outcome, run_eagerly, same_randomness
from dshost.export.program import Program
from dshost.export.rounding import CoarseRounding
from dshost.export.weights import values_kept

Runner = Callable[[list[Tensor]], list[Tensor]]

# Relative, in the 2-norm. A gradient gets more room because rounding can tip a ReLU over.
_VALUE_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-2
_16_BIT_TOLERANCE = 3e-2

# Gradients below this share of the largest are held to the bound of one of that size.
_LEAST_GRADIENT = 1e-4
_LEAST_16_BIT_GRADIENT = 1e-2
# A gradient that coarser rounding changes by this share is mostly noise. A tipped ReLU does less.
_NOISY = 0.25

_NUDGES = 3
_NUDGE = 1e-2  # of each weight, or of _LEAST_NUDGED if that is more: a zero must move too
_LEAST_NUDGED = 0.1


@dataclass
class _Difference:
    description: str
    may_be_rounding: bool = False


def _norm(tensor: Tensor) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).norm())


def _distance(a: Tensor, b: Tensor) -> float:
    return _norm(a.double() - b.double())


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


def _first_difference(
    program: Program, run: Runner, sizes: Sizes, eager: Outcome, coarse: Outcome | None = None
) -> _Difference | None:
    weights = [weight.tensor.detach().contiguous().clone() for weight in program.weights]
    try:
        with same_randomness(program.device), torch.no_grad():
            compiled = Outcome(run([*weights, *program.arguments(sizes)]), weights)
    except RuntimeError as error:
        return _Difference(f"it fails ({error})")

    # In 16 bits, eager PyTorch's own distance from fp32 shows how much rounding does.
    is_exact = program.precision == "fp32"
    exact = eager if is_exact else run_eagerly(replace(program, precision="fp32"), sizes)
    outcomes = (list(_parts(program, x)) for x in (eager, compiled, exact, coarse or eager))
    parts = [
        (name, is_gradient, wanted, *(x for _, x, _ in others))
        for (name, wanted, is_gradient), *others in zip(*outcomes, strict=False)
    ]
    for name, _, wanted, got, *_ in parts:
        if got.shape != wanted.shape:
            return _Difference(f"{name} has the shape {list(got.shape)}, not {list(wanted.shape)}")
        if (wanted.isfinite() & ~got.isfinite()).any():
            return _Difference(f"{name} is not finite")

    largest = max((_norm(x) for _, is_gradient, x, *_ in parts if is_gradient), default=0) or 1
    least_gradient = largest * (_LEAST_GRADIENT if is_exact else _LEAST_16_BIT_GRADIENT)
    for name, is_gradient, wanted, got, precise, rough in parts:
        if not is_exact and not wanted.is_floating_point():
            continue  # an argmax may tip either way
        tolerance = _GRADIENT_TOLERANCE if is_gradient else _VALUE_TOLERANCE
        scale = max(_norm(wanted), least_gradient if is_gradient else 0.1)
        allowed = scale * (tolerance if is_exact else _16_BIT_TOLERANCE)
        allowed += 3 * _distance(wanted, precise)
        # As of a bias before a batch norm, whose gradient is zero in theory.
        if is_gradient and (noise := _distance(wanted, rough)) > _NOISY * _norm(wanted):
            allowed += noise
        if (gap := _distance(wanted, got)) > allowed:
            return _Difference(f"{name} is off by {gap:.3g} in {_norm(wanted):.3g}", True)
    return None


def _nudge(program: Program, seed: int) -> None:
    """Away from zero, since a weight may have to keep its sign."""
    random = torch.Generator(program.device).manual_seed(seed)
    for values in (weight.tensor.data for weight in program.weights if weight.trained):
        steps = torch.empty_like(values).normal_(0, _NUDGE, generator=random)
        steps *= values.abs().clamp(min=_LEAST_NUDGED)
        values += torch.where(values == 0, steps, steps.copysign(values))


def _is_right_nearby(
    program: Program, run: Runner, sizes: Sizes, eager: Outcome, seed: int
) -> bool:
    # Where PyTorch itself fails or loses its numbers, there is nothing to compare.
    with values_kept(program.weights), suppress(RuntimeError, ValueError):
        _nudge(program, seed)
        nearby = run_eagerly(program, sizes)
        pairs = zip(eager.outputs, nearby.outputs, strict=True)
        if any((before.isfinite() & ~now.isfinite()).any() for before, now in pairs):
            return False
        if _first_difference(program, run, sizes, nearby) is None:
            return True
        with CoarseRounding():  # type: ignore[no-untyped-call]
            coarse = run_eagerly(program, sizes)
        return _first_difference(program, run, sizes, nearby, coarse) is None
    return False


def difference(program: Program, run: Runner, sizes: Sizes, eager: Outcome) -> str | None:
    """Describes a result that differs by more than rounding.

    Where an activation sits on its kink, rounding picks the slope, and either is right. That passes
    once the weights have moved a little, and a fault does not. Noise is measured only then, since
    on a kink it would hide any fault.
    """
    found = _first_difference(program, run, sizes, eager)
    if found is None:
        return None
    seeds = range(_NUDGES if found.may_be_rounding else 0)
    is_right = any(_is_right_nearby(program, run, sizes, eager, seed) for seed in seeds)
    return None if is_right else found.description
