"""An unmodified LightningModule, read as Lightning's Trainer would read it."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dshost.export.lightning_hooks import is_lightning_module, is_overridden, refuse_lost_hooks
from dshost.export.plain_module import named_predictions
from dshost.export.refusal import Refusal, Unavailable, current_line, line_of, log
from dshost.export.source import SPLITS, Metric, Result, Scheduler, Settings, Source, Step

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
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
        if "max-epochs" in self._settings and hasattr(loader, "__len__"):
            batches = self.accumulate_grad_batches * int(self._settings.get("devices", 1))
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
        self.metrics[metric_name(self._split, name)] = Metric(value, options.get("batch_size"))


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


def _step(model: Any, owner: Any, split: str, method: Callable[..., Any], trainer: Any) -> Step:
    base = next(c for c in type(model).__mro__ if c.__name__ == "LightningModule")
    takes_index = len(inspect.signature(method).parameters) > 1
    index = Unavailable("batch_idx", f"Remove its use; {_CLOCK}")
    absent = "Remove the call: dshost writes what self.log is given."
    phase = {"training": "train", "validating": "val", "testing": "test", "predicting": "predict"}

    def run(batch: Any, clock: Tensor) -> Result:
        logged = _Log(split)
        vars(trainer).update({name: split == value for name, value in phase.items()})
        properties = mock.patch.multiple(
            base,
            global_step=clock[0],
            current_epoch=clock[1],
            logger=Unavailable("self.logger", absent),
            loggers=Unavailable("self.loggers", absent),
        )
        with properties, _attached(model, trainer, logged):
            batch = owner.on_after_batch_transfer(owner.on_before_batch_transfer(batch, 0), 0)
            output = method(batch, index) if takes_index else method(batch)
        return _result(split, output, logged.metrics)

    return Step(run, method)


def _loaders(owner: Any) -> dict[str, Any]:
    loaders = {}
    for split in SPLITS:
        method = f"{split}_dataloader"
        if not is_overridden(owner, method):
            continue
        loader = getattr(owner, method)()
        if isinstance(loader, list | tuple) and len(loader) == 1:
            loader = loader[0]
        if isinstance(loader, list | tuple | Mapping):
            raise Refusal(
                f"{method} returns several loaders, but a split has one",
                "Join them with ConcatDataset, or give each a run of `dshost validate`.",
                line_of(getattr(owner, method)),
            )
        if loader is not None:
            loaders[split] = loader
    return loaders


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _read_optimizers(source: Source, configure: Callable[[], Any]) -> None:
    """Accepts each of the forms that Lightning documents."""
    source.optimizer_line = line = line_of(configure)
    optimizers = _listed(configure())
    schedulers, monitor = [], None
    if len(optimizers) == 2 and isinstance(optimizers[0], list):
        optimizers, schedulers = optimizers[0], _listed(optimizers[1])
    if len(optimizers) == 1 and isinstance(entry := optimizers[0], Mapping):
        optimizers, schedulers = [entry["optimizer"]], _listed(entry.get("lr_scheduler"))
        monitor = entry.get("monitor")
    if len(optimizers) != 1 or not isinstance(optimizers[0], Optimizer):
        problem = "configure_optimizers must give exactly one optimizer"
        raise Refusal(problem, "Use parameter groups for different settings.", line)
    if len(schedulers) > 1:
        raise Refusal("there are several schedulers", "Join them with ChainedScheduler.", line)

    source.optimizer = optimizers[0]
    for given in schedulers:
        entry = given if isinstance(given, Mapping) else {"scheduler": given}
        if entry.get("frequency", 1) != 1:
            fix = "Use 1, with a scheduler that changes the rate less often."
            raise Refusal("the scheduler's frequency is not 1", fix, line)
        monitor = entry.get("monitor", monitor) or "val_loss"
        split = "train" if metric_name("train", monitor) != monitor else "val"
        watched = f"{split}/{metric_name(split, monitor)}"
        source.scheduler = Scheduler(entry["scheduler"], entry.get("interval", "epoch"), watched)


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
        for owner in owners:
            owner.prepare_data()
        for stage, method in (("fit", "train"), ("test", "test"), ("predict", "predict")):
            if stage == "fit" or is_overridden(owners[0], f"{method}_dataloader"):
                for owner in owners:
                    owner.setup(stage)
        model.configure_model()
        source = Source(model, {}, _loaders(model) | _loaders(owners[0]) | loaders)
        trainer.plan(source.loaders.get("train"))
        _read_optimizers(source, model.configure_optimizers)
    if source.scheduler:
        source.scheduler.surroundings = lambda: _attached(model, trainer)

    transfers = ("on_before_batch_transfer", "on_after_batch_transfer")
    owner = next((x for x in owners if any(is_overridden(x, name) for name in transfers)), model)
    for split, name in zip(SPLITS, _STEPS, strict=True):
        if is_overridden(model, name) and name not in ignore:
            source.steps[split] = _step(model, owner, split, getattr(model, name), trainer)
    if "train" not in source.steps:
        raise Refusal(f"{type(model).__name__} has no training_step", "Add one.")
    if evaluating := [name for name, module in model.named_modules() if not module.training]:
        log.warning(
            "'%s' is in evaluation mode and stays so during training, as in Lightning",
            evaluating[0] or type(model).__name__,
        )
    return source
