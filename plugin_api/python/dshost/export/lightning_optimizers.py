"""What a LightningModule's configure_optimizers gives, in each form that Lightning documents."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from dshost.export.refusal import Refusal, line_of
from dshost.export.source import Scheduler, Source


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def read_optimizers(source: Source, configure: Callable[[], Any]) -> str | None:
    """Returns the logged name that the scheduler watches, if it watches any."""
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
    if not schedulers:
        return None
    entry = schedulers[0] if isinstance(schedulers[0], Mapping) else {"scheduler": schedulers[0]}
    if entry.get("frequency", 1) != 1:
        fix = "Use 1, with a scheduler that changes the rate less often."
        raise Refusal("the scheduler's frequency is not 1", fix, line)
    source.scheduler = Scheduler(entry["scheduler"], entry.get("interval", "epoch"))
    if not isinstance(source.scheduler.instance, lr_scheduler.ReduceLROnPlateau):
        return None
    if source.scheduler.interval != "epoch":
        fix = "Use the interval 'epoch', and `dshost --val-every N` to look more often."
        raise Refusal("a plateau's patience would count validations, not steps", fix, line)
    watched: str | None = entry.get("monitor") or monitor
    return watched or ("val_loss" if source.scheduler.instance.mode == "min" else None)


def insist_on_watched(source: Source, watched: str | None, validated: Collection[str]) -> None:
    """Of a training metric, dshost's plateau would count logged rows where Lightning's counts
    epochs."""
    if watched is not None and watched not in validated:
        logged = f", such as '{next(iter(validated))}'" if validated else ""
        raise Refusal(
            f"the scheduler watches '{watched}', which no validation_step logs",
            f"dshost's plateau counts validations. Monitor what that step logs{logged}.",
            source.optimizer_line,
        )
