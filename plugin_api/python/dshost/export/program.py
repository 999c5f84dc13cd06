"""A step as a function of tensors alone, in the form that the `exported` plugin calls.

    (weights..., batch..., seed, clock) -> (numbers, predictions..., gradients...)

`numbers` holds a sum and a weight for the loss, then for each metric. The gradients are those of
the loss's sum times `seed`. Buffers change in place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dshost.export.batch import Layout, Sizes
from dshost.export.denominators import Denominators
from dshost.export.refusal import Refusal, line_of
from dshost.export.source import Result, Step
from dshost.export.weights import Weight, substituted

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Program:
    model: nn.Module
    weights: list[Weight]
    step: Step
    layout: Layout
    split: str
    precision: str
    device: str
    weigh: Callable[[Any], Any] | None  # the user's own weight of a batch's loss
    # What the outputs are, known after the first call.
    metrics: list[str] = field(default_factory=list)
    predictions: list[str] = field(default_factory=list)
    gradients: list[int] = field(default_factory=list)  # positions among the weights

    def refusal(self, problem: str, fix: str) -> Refusal:
        return Refusal(problem, fix, line_of(self.step.written_as))

    def arguments(self, sizes: Sizes, clock: tuple[int, int] = (1, 1)) -> list[Tensor]:
        """Those after the weights."""
        seed = torch.tensor(0.5, device=self.device)
        return [*self.layout.resized(sizes), seed, torch.tensor(clock, device=self.device)]

    def set_mode(self) -> None:
        if self.split != "train":
            self.model.eval()

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Leaves on the model whatever attributes the step sets."""
        weights, (*tensors, seed, clock) = inputs[: len(self.weights)], inputs[len(self.weights) :]
        training = self.split == "train"
        self.set_mode()
        samples = tensors[0].shape[0]
        autocast = torch.autocast(
            self.device, PRECISIONS[self.precision], self.precision != "fp32", cache_enabled=False
        )
        with substituted(self.weights, weights), torch.set_grad_enabled(training):
            batch = self.layout.batch(tensors)
            weight = self.weigh(batch) if self.weigh and self.split != "predict" else None
            with autocast, Denominators() as denominators:
                result = self.step.run(batch, clock)
            if weight is None:
                divisor = denominators.of(result.loss)
                weight = samples if divisor is None else divisor
            numbers = self._numbers(result, weight, samples)
            predictions = self._predictions(result, samples)
            gradients = self._gradients(result, weights, seed * numbers[1]) if training else []
            # After backward, which may need a buffer's old values.
            with torch.no_grad():
                for declared, tensor in zip(self.weights, weights, strict=True):
                    if declared.current is not tensor:
                        self._assign(declared, tensor)
        return (torch.stack(numbers), *predictions, *gradients)

    def _assign(self, weight: Weight, tensor: Tensor) -> None:
        if weight.current.shape != tensor.shape or weight.current.dtype != tensor.dtype:
            problem = f"the step changes the shape or type of '{weight.names[0]}'"
            raise self.refusal(problem, "Give it its final shape and type in __init__.")
        tensor.copy_(weight.current)

    def _number(self, name: str, value: Any) -> Tensor:
        if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
            number: Any = value  # the stubs do not know that it may be symbolic
            return torch.scalar_tensor(number, dtype=torch.float32, device=self.device)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise self.refusal(f"{name} is not one number", "Give its mean over the batch.")
        return value.detach().reshape(()).to(self.device, torch.float32)

    def _numbers(self, result: Result, weight: Any, samples: int) -> list[Tensor]:
        self.metrics = list(result.metrics)
        pairs = [("the loss", *((0, 0) if result.loss is None else (result.loss, weight)))]
        for name, metric in result.metrics.items():
            pairs.append(
                (f"'{name}'", metric.mean, samples if metric.weight is None else metric.weight)
            )
        numbers = []
        for name, mean, count in pairs:
            total = self._number(f"the weight of {name}", count)
            # A mean over nothing is NaN.
            numbers += [torch.where(total == 0, 0, self._number(name, mean) * total), total]
        return numbers

    def _predictions(self, result: Result, samples: int) -> list[Tensor]:
        self.predictions = list(result.predictions)
        for name, rows in result.predictions.items():
            if not isinstance(rows, Tensor) or rows.dim() == 0 or rows.shape[0] != samples:
                problem = f"the prediction '{name}' is not a tensor with one row per sample"
                raise self.refusal(problem, "Return such a tensor, or a dict of them.")
        return [rows.contiguous() for rows in result.predictions.values()]

    def _gradients(self, result: Result, weights: Sequence[Tensor], seed: Tensor) -> list[Tensor]:
        loss = result.loss
        trained = [i for i, weight in enumerate(self.weights) if weight.trained]
        if not isinstance(loss, Tensor) or not loss.requires_grad or not trained:
            problem = "the training step gives no loss that depends on the trained parameters"
            raise self.refusal(problem, "Return the loss as a tensor, for every batch.")
        found = torch.autograd.grad(
            loss.float().reshape(()), [weights[i] for i in trained], seed, allow_unused=True
        )
        self.gradients = [i for i, x in zip(trained, found, strict=True) if x is not None]
        if any(x is not None and x.is_sparse for x in found):
            raise self.refusal("a gradient is sparse", "Build embeddings with sparse=False.")
        return [x.contiguous() for x in found if x is not None]
