"""dshost's settings as a Trainer's arguments."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import BatchSampler

from dshost.errors import UsageError
from dshost.trainer.patching import patched

# By setting: the Trainer's argument, and the setting's default.
_ARGUMENTS: dict[str, tuple[str, Any]] = {
    "max-steps": ("max_steps", None),
    "max-epochs": ("max_epochs", None),
    "accumulate": ("accumulate_grad_batches", 1),
    "clip-norm": ("gradient_clip_val", None),
    "val-every": ("val_check_interval", None),
    "val-every-epochs": ("check_val_every_n_epoch", 1),
    "sanity-batches": ("num_sanity_val_steps", 2),
    "limit-train-batches": ("limit_train_batches", None),
    "limit-val-batches": ("limit_val_batches", None),
    "limit-test-batches": ("limit_test_batches", None),
    "limit-predict-batches": ("limit_predict_batches", None),
}
_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed"}
_DECIDED_BY = {
    "optim.": "its configure_optimizers",
    "sched.": "its configure_optimizers",
    "data.": "its DataLoader",
    "global-batch-size": "its DataLoader and --accumulate",
    "check-steps": "dshost, which checks each step at once",
}
_FOR_THE_CORES_STEP = ("recheck", "skip-spikes", "spike-factor")


def refuse_core_settings(settings: dict[str, Any]) -> None:
    allowed = ("optim.lr", "global-batch-size") if settings["invariant"] else ("optim.lr",)
    for name, value in settings.items():
        if name in _FOR_THE_CORES_STEP and value is not None:
            raise UsageError(f"--{name} does not apply to a Python model, which runs its own steps")
        for prefix, decider in _DECIDED_BY.items():
            if name.startswith(prefix) and name not in allowed and value is not None:
                raise UsageError(
                    f"--{name} does not apply to a Python model; {decider} decides that"
                )


def refuse_trainer_settings(settings: dict[str, Any], trainer: Any) -> None:
    """In a script, the Trainer's own arguments are the only source of these."""
    others = {"seed": ("", 0), "global-batch-size": ("accumulate_grad_batches", None)}
    for name, (argument, default) in (_ARGUMENTS | others).items():
        if settings[name] != default:
            instead = (
                f"use the Trainer's argument {argument}" if argument else "call seed_everything"
            )
            raise UsageError(f"--{name} does not apply to a dshost.Trainer; {instead}")
    if settings["precision"] != precision_of(trainer):
        raise UsageError(
            "--precision does not apply to a dshost.Trainer; use the Trainer's argument precision"
        )


def precision_of(trainer: Any) -> str:
    return next(
        (ours for ours, theirs in _PRECISIONS.items() if theirs == trainer.precision), "fp32"
    )


def loss_scaling_of(trainer: Any) -> list[str]:
    """A GradScaler's arguments as flags, since the core does its work."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not scaler.is_enabled():
        return []
    if (scaler.get_growth_factor(), scaler.get_backoff_factor()) != (2, 0.5):
        raise UsageError("dshost does not support a GradScaler's growth_factor or backoff_factor")
    scale, window = scaler.get_scale(), scaler.get_growth_interval()
    return ["--loss-scale", str(scale), "--loss-scale-window", str(window)]


def trainer_arguments(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The command line's settings, over the `defaults` that the model's file gives."""
    given = {
        argument: settings[name]
        for name, (argument, default) in _ARGUMENTS.items()
        if settings[name] != default
    }
    if settings["global-batch-size"]:
        given["accumulate_grad_batches"] = _batches_in_a_step(settings)
    limits = {"max_steps", "max_epochs"}
    arguments = {k: v for k, v in defaults.items() if k not in limits or not limits & given.keys()}
    arguments |= given
    # dshost counts these in steps, and Lightning in batches.
    for name in given.keys() & {"val_check_interval", "limit_train_batches"}:
        if arguments[name] >= 1:
            arguments[name] = int(arguments[name]) * arguments.get("accumulate_grad_batches", 1)
    if "val_check_interval" in given:
        arguments["check_val_every_n_epoch"] = None
    if not limits & arguments.keys():
        arguments["max_epochs"] = 1 if settings["max-time"] is None else -1
    if settings["precision"] in _PRECISIONS:
        arguments["precision"] = _PRECISIONS[settings["precision"]]
    return {"log_every_n_steps": settings["log-every"]} | arguments


def _batches_in_a_step(settings: dict[str, Any]) -> int:
    total, each = settings["global-batch-size"], settings["batch-size"]
    if not each or total % each != 0 or settings["accumulate"] != 1:
        raise UsageError(
            "for a Python model, --global-batch-size needs a --batch-size that divides it, and no "
            "--accumulate"
        )
    return int(total // each)


def settings_as_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    """For the `settings` that a factory gives dshost-export."""
    if unknown := settings.keys() - _ARGUMENTS.keys():
        raise UsageError(
            f"the factory's settings have '{min(unknown)}'; give it on the command line"
        )
    return {_ARGUMENTS[name][0]: value for name, value in settings.items()}


@contextmanager
def learning_rate(rate: float | None) -> Iterator[None]:
    """--optim.lr stands for the `lr` of each optimizer made, from which its scheduler starts."""
    original = Optimizer.__init__

    def initialise(self: Optimizer, params: Any, defaults: dict[str, Any]) -> None:
        original(self, params, defaults | {"lr": rate} if "lr" in defaults else defaults)

    with patched(Optimizer, **({} if rate is None else {"__init__": initialise})):
        yield


def insist_on_learning_rate(rate: float | None, optimizers: list[Optimizer]) -> None:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if rate is not None and all(
        group.get("initial_lr", group.get("lr")) != rate for group in groups
    ):
        raise UsageError(
            "--optim.lr would have no effect, since each parameter group or the scheduler has a "
            "rate of its own; make that rate an argument of the model, and pass --model.NAME"
        )


def with_batch_size(loader: Any, size: int) -> Any:
    """--batch-size, for a DataLoader that forms its batches in the usual way."""
    outer: Any = getattr(loader, "batch_sampler", None)
    # For a prediction, Lightning has wrapped it in order to see its indices.
    inner = outer._batch_sampler if type(outer).__name__ == "_IndexBatchSamplerWrapper" else outer
    if type(inner) is not BatchSampler:
        raise UsageError(
            "--batch-size cannot change a loader that forms its own batches; make the size an "
            "argument of the model, and pass --model.NAME"
        )
    resized = copy.copy(loader)
    batches = BatchSampler(inner.sampler, size, inner.drop_last)
    wrapped = batches if inner is outer else type(outer)(batches)
    vars(resized).update(batch_size=size, batch_sampler=wrapped)
    return resized
