"""A PyTorch scheduler as one of dshost's schedules, or else as a recording of its rates."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from dshost.export.refusal import Line, Refusal, line_that_raised, log, summary_of
from dshost.export.source import Scheduler, Settings

# How much to record, unless the run is known to be longer.
_HORIZON = {"step": 100_000, "epoch": 10_000}


@dataclass
class Schedule:
    """Of one parameter group."""

    settings: Settings  # without "sched."
    factors: tuple[float, ...] = ()  # of the group's base rate, if it was recorded


def base_rate(group: dict[str, Any]) -> float:
    return float(group.get("initial_lr", group["lr"]))


def _plateau(scheduler: Scheduler, group: int) -> Settings:
    given = scheduler.instance
    names = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")
    settings = {name.replace("_", "-"): getattr(given, name) for name in names}
    return settings | {
        "name": "plateau",
        "monitor": scheduler.monitor or "val/loss",
        "min-lr": given.min_lrs[group],
    }


def _from_transformers(function: Any) -> Settings | None:
    """Its get_*_schedule_with_warmup are LambdaLRs of these partial functions."""
    inner = getattr(function, "func", None)
    if getattr(inner, "__module__", "") != "transformers.optimization":
        return None
    name, given = getattr(inner, "__name__", ""), function.keywords
    warmup = {"warmup": given.get("num_warmup_steps")}
    if name == "_get_constant_schedule_with_warmup_lr_lambda":
        return {"name": "constant", **warmup}
    if name == "_get_linear_schedule_with_warmup_lr_lambda":
        return {"name": "linear", "total": given["num_training_steps"], **warmup}
    if name == "_get_cosine_schedule_with_warmup_lr_lambda" and not given.get("min_lr_rate"):
        total, cycles = given["num_training_steps"], given["num_cycles"]
        return {"name": "cosine", "total": total, "cycles": cycles, **warmup}
    return None


def _named(scheduler: Scheduler, group: int, length: int | None) -> Settings | None:
    given: Any = scheduler.instance
    settings: Settings | None = None
    # Exact types, since a subclass may do anything.
    if type(given) is lr_scheduler.ReduceLROnPlateau:
        settings = _plateau(scheduler, group)
    elif type(given) in (lr_scheduler.StepLR, lr_scheduler.ExponentialLR) and given.gamma <= 1:
        settings = {
            "name": "step",
            "step-size": getattr(given, "step_size", 1),
            "gamma": given.gamma,
        }
    elif type(given) is lr_scheduler.CosineAnnealingLR and given.eta_min == 0:
        settings = {"name": "cosine", "total": given.T_max}
    elif type(given) is lr_scheduler.LambdaLR:
        settings = _from_transformers(given.lr_lambdas[group])
    # Without a total it spans the run, as it would in Lightning on any number of ranks.
    if settings and scheduler.run_length and settings.get("total") == scheduler.run_length:
        del settings["total"]
    # Past its end, dshost's cosine stays at the bottom where PyTorch's rises again.
    elif settings and settings["name"] == "cosine" and (length or math.inf) > settings["total"]:
        return None
    counts = ("warmup", "total", "step-size")
    if settings and not all(isinstance(settings.get(x, 0), int) for x in counts):
        return None
    return settings


@contextmanager
def _rewound(optimizer: Optimizer, scheduler: Any) -> Iterator[None]:
    state = copy.deepcopy(scheduler.state_dict())
    groups = [dict(group) for group in optimizer.param_groups]
    try:
        yield
    finally:
        scheduler.load_state_dict(state)
        for group, before in zip(optimizer.param_groups, groups, strict=True):
            group.update(before)


def _record(
    optimizer: Optimizer, scheduler: Any, count: int, line: Line | None
) -> list[tuple[float, ...]]:
    groups = optimizer.param_groups

    def others() -> list[Any]:
        return [[group.get(x) for x in ("momentum", "betas", "weight_decay")] for group in groups]

    fixed = others()
    rates = [[float(group["lr"]) for group in groups]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that optimizer.step() was not called first
        while len(rates) < count:
            try:
                scheduler.step()
            except Refusal:
                raise
            except Exception as error:
                if len(rates) > 1:
                    log.info("the scheduler ends (%s)", summary_of(error))  # as OneCycleLR does
                    break
                raise Refusal(
                    f"{type(scheduler).__name__} cannot be recorded ({summary_of(error)})",
                    "Use one whose step() takes no argument, or ReduceLROnPlateau itself.",
                    line_that_raised(error) or line,
                ) from error
            rates.append([float(group["lr"]) for group in groups])
            if others() != fixed:
                problem = f"{type(scheduler).__name__} changes more than the learning rate"
                raise Refusal(problem, "Pass cycle_momentum=False.", line)
    log.info("recorded %d learning rates of %s", len(rates), type(scheduler).__name__)
    return [
        tuple(rate / (base_rate(group) or 1) for rate in column)
        for group, column in zip(groups, zip(*rates, strict=True), strict=True)
    ]


def schedules_of(
    optimizer: Optimizer, scheduler: Scheduler | None, settings: Settings, line: Line | None
) -> list[Schedule]:
    """One for each parameter group."""
    groups = range(len(optimizer.param_groups))
    if scheduler is None:
        return [Schedule({}) for _ in groups]
    if scheduler.interval not in _HORIZON:
        raise Refusal(f"the interval '{scheduler.interval}' is unknown", "Use step or epoch.", line)
    if getattr(scheduler.instance, "last_epoch", 0) > 0:
        raise Refusal("the scheduler has already been stepped", "Export with a new one.", line)

    if getattr(scheduler.instance, "mode", None) == "max" and scheduler.monitor is None:
        raise Refusal(
            "the scheduler waits for a metric to rise, but none is named",
            'Give "monitor": NAME beside the scheduler, such as "accuracy".',
            line,
        )

    length = settings.get(f"max-{scheduler.interval}s")
    interval = {"interval": scheduler.interval}
    named = [x for group in groups if (x := _named(scheduler, group, length))]
    if len(named) == len(groups):
        return [Schedule(interval | each) for each in named]
    count = max(_HORIZON[scheduler.interval], length or 0)
    with scheduler.surroundings(), _rewound(optimizer, scheduler.instance):
        recorded = _record(optimizer, scheduler.instance, count, line)
    return [Schedule(interval | {"name": "recorded"}, factors) for factors in recorded]
