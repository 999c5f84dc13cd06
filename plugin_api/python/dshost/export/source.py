"""What the exporter needs of a model, whichever way it was written."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dshost.export.refusal import Line

SPLITS = ("train", "val", "test", "predict")

Settings = dict[str, Any]  # dshost's, by their names without the dashes


@dataclass
class Metric:
    mean: Tensor | float
    weight: Tensor | int | None = None  # the batch's samples, unless given


@dataclass
class Result:
    loss: Tensor | None = None  # a mean
    metrics: dict[str, Metric] = field(default_factory=dict)
    predictions: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Step:
    # Takes the batch and the clock, a tensor of the updates and the epochs done.
    run: Callable[[Any, Tensor], Result]
    written_as: Callable[..., Any]  # the user's function


@dataclass
class Scheduler:
    instance: Any
    interval: str  # "step" or "epoch"
    monitor: str | None = None  # the metric that a plateau watches
    run_length: int | None = None  # in intervals, if the scheduler was built with it in mind
    surroundings: Callable[[], AbstractContextManager[None]] = nullcontext  # for its step()


@dataclass
class Source:
    model: nn.Module
    steps: dict[str, Step]  # by split, as are the loaders
    loaders: dict[str, Iterable[Any]]
    optimizer: Optimizer | None = None
    scheduler: Scheduler | None = None
    optimizer_line: Line | None = None
    # Whether the model has asked for their number so far, as a step still may.
    depends_on_ranks: Callable[[], bool] = lambda: False
