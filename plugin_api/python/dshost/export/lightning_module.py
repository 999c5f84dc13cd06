"""An unmodified LightningModule, read as Lightning's Trainer would read it."""

import inspect
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from dshost.export.lightning_hooks import is_lightning_module, is_overridden, refuse_lost_hooks
from dshost.export.lightning_loaders import set_up
from dshost.export.lightning_optimizers import insist_on_watched, read_optimizers
from dshost.export.plain_module import named_predictions
from dshost.export.refusal import Refusal, Unavailable, current_line
from dshost.export.source import SPLITS, Metric, Result, Settings, Source, Step

_STEPS = dict(
    zip(SPLITS, ("training_step", "validation_step", "test_step", "predict_step"), strict=True)
)
_PHASES = {"training": "train", "validating": "val", "testing": "test", "predicting": "predict"}
_SPLIT_PREFIX = {"train": "train(ing)?", "val": "val(id(ation)?)?", "test": "test", "predict": "$^"}
_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx")
_CLOCK = "self.global_step and self.current_epoch are there, as tensors."


def metric_name(split: str, logged: str) -> str:
    """dshost puts the split before a name, so `val_acc` is `acc` here and `val/acc` in the run."""
    prefix = _SPLIT_PREFIX[split]
    return re.sub(f"^{prefix}[_/]|[_/]{prefix}$", "", logged, count=1)


class _Trainer(Unavailable):
    """Knows the run's length, which configure_optimizers often asks for, and nothing else."""

    datamodule: Any

    def __init__(self, settings: Settings) -> None:
        super().__init__(
            "this part of self.trainer",
            "It offers max_epochs, max_steps and estimated_stepping_batches once --set "
            f"max-epochs=N or max-steps=N gives the run's length. In a step, {_CLOCK}",
        )
        self._settings = settings
        self.accumulate_grad_batches = int(settings.get("accumulate", 1))
        if "max-steps" in settings or "max-epochs" in settings:
            self.max_steps = int(settings.get("max-steps", -1))
        if "max-epochs" in settings:
            self.max_epochs = int(settings["max-epochs"])

    def __bool__(self, *_: object) -> bool:
        return True

    def plan(self, loader: Any) -> None:
        limits = [self.max_steps] if "max-steps" in self._settings else []
        if "max-epochs" in self._settings:
            batches = self.accumulate_grad_batches * int(self._settings.get("devices", 1))
            with suppress(TypeError):  # a stream has no length
                limits.append(self.max_epochs * math.ceil(len(loader) / batches))
        if limits:
            self.estimated_stepping_batches = min(limits)


@contextmanager
def _attached(model: nn.Module, trainer: _Trainer, logged: Any = None) -> Iterator[None]:
    modules = [module for module in model.modules() if is_lightning_module(module)]
    before = [vars(module)["_trainer"] for module in modules]
    try:
        for module in modules:
            vars(module).update(_trainer=trainer, log=logged or _Log("train"))
        yield
    finally:
        for module, own in zip(modules, before, strict=True):
            vars(module)["_trainer"] = own
            del vars(module)["log"]


class _Log:
    """Takes the place of self.log."""

    def __init__(self, split: str) -> None:
        self._split = split
        self.metrics: dict[str, Metric] = {}
        self.names: list[str] = []  # as they were logged

    def __call__(self, name: str, value: Any, *positional: Any, **options: Any) -> None:
        options |= zip(_LOG_OPTIONS, positional, strict=False)
        if isinstance(value, nn.Module):
            raise Refusal(
                f"'{name}' is a torchmetrics object, whose state lives in Python",
                "Log the batch's mean as a tensor, such as (logits.argmax(1) == y).float().mean().",
                current_line(),
            )
        if options.get("reduce_fx", "mean") not in ("mean", "avg", torch.mean):
            raise Refusal(
                f"'{name}' is not reduced by its mean, as all of dshost's metrics are",
                "Log a mean, or compute it afterwards from the output of `dshost predict`.",
                current_line(),
            )
        key = metric_name(self._split, name)
        if self.metrics.setdefault(key, Metric(value, options.get("batch_size"))).mean is not value:
            raise Refusal(
                f"'{name}' would replace another value that this step logs as {self._split}/{key}",
                "Give each its own name, or log their mean.",
                current_line(),
            )
        self.names.append(name)


def _result(split: str, output: Any, metrics: dict[str, Any]) -> Result:
    if split == "predict":
        return Result(predictions=named_predictions(output))
    loss = output.get("loss") if isinstance(output, Mapping) else output
    logged = metrics.pop("loss", None)
    if split != "train":
        # Only hooks would see what an evaluation step returns, so what it logs comes first.
        is_loss = isinstance(loss, Tensor) and loss.dim() == 0
        return Result(logged.mean if logged else loss if is_loss else None, metrics)
    if logged and logged.mean is not loss:
        metrics["logged_loss"] = logged
    return Result(loss, metrics)


def _stand_ins(owners: list[Any], trainer: _Trainer) -> ExitStack:
    """For a datamodule's trainer, and for the optimizer or scheduler if the module has kept it."""
    stack = ExitStack()
    *datamodules, model = owners
    for datamodule in datamodules:
        stack.enter_context(mock.patch.object(datamodule, "trainer", trainer, create=True))
    fix = "Return the scheduler from configure_optimizers: dshost steps it, and logs the rate."
    for name, value in list(vars(model).items()):
        if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            absent = Unavailable(f"self.{name}", fix)
            stack.enter_context(mock.patch.object(model, name, absent))
    return stack


def _step(
    source: Source, owners: list[Any], split: str, trainer: _Trainer, watched: str | None
) -> Step:
    model = owners[-1]
    method = getattr(model, _STEPS[split])
    base = next(c for c in type(model).__mro__ if c.__name__ == "LightningModule")
    before, after = (
        getattr(next((x for x in owners if is_overridden(x, name)), model), name)
        for name in ("on_before_batch_transfer", "on_after_batch_transfer")
    )
    takes_index = len(inspect.signature(method).parameters) > 1
    index = Unavailable("batch_idx", f"Remove its use; {_CLOCK}")
    absent = "Remove the call: dshost writes what self.log is given."

    def run(batch: Any, clock: Tensor) -> Result:
        logged = _Log(split)
        vars(trainer).update({name: split == value for name, value in _PHASES.items()})
        properties = mock.patch.multiple(
            base,
            global_step=clock[0],
            current_epoch=clock[1],
            logger=Unavailable("self.logger", absent),
            loggers=Unavailable("self.loggers", absent),
        )
        with properties, _stand_ins(owners, trainer), _attached(model, trainer, logged):
            batch = after(before(batch, 0), 0)
            output = method(batch, index) if takes_index else method(batch)
        if split == "val":
            insist_on_watched(source, watched, logged.names)
        return _result(split, output, logged.metrics)

    return Step(run, method)


def lightning_source(
    model: Any,
    datamodule: Any,
    loaders: dict[str, Any],
    settings: Settings,
    ignore: Collection[str],
) -> Source:
    refuse_lost_hooks(model, datamodule, ignore)
    owners = [model] if datamodule is None else [datamodule, model]
    trainer = _Trainer(settings)
    if datamodule is not None:
        trainer.datamodule = datamodule
    with _attached(model, trainer):
        source = Source(model, {}, set_up(model, owners, loaders))
        trainer.plan(source.loaders.get("train"))
        watched = read_optimizers(source, model.configure_optimizers)
    if source.scheduler:
        source.scheduler.surroundings = lambda: _attached(model, trainer)
        if watched:
            source.scheduler.monitor = f"val/{metric_name('val', watched)}"

    for split, name in _STEPS.items():
        if is_overridden(model, name) and name not in ignore:
            source.steps[split] = _step(source, owners, split, trainer, watched)
    if "train" not in source.steps:
        raise Refusal(f"{type(model).__name__} has no training_step", "Add one.")
    if "val" not in source.steps:
        insist_on_watched(source, watched, ())
    return source
